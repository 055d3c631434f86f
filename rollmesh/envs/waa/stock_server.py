"""The getters and metrics of WAA that OpenAdapt's evaluate server cannot call. It scores their errors as 0."""

from collections.abc import Mapping
from typing import Any

# These read `env.vm_platform`, which that server's stand-in for the environment lacks; four through another getter.
_GETTERS = """
active_tab_html_parse active_tab_info active_tab_url_parse active_url_from_accessTree bookmarks chrome_font_size
chrome_language cookie_data cookie_data_for_edge data_delete_automacally data_delete_automacally_from_edge
default_search_engine default_search_engine_from_edge default_video_player edge_font_size enable_do_not_track
enable_do_not_track_from_edge enable_enhanced_safety_browsing enable_enhanced_safety_browsing_from_edge
enabled_experiments favorites find_installed_extension_name find_unpacked_extension_path gimp_config_file history
history_for_edge new_startup_page profile_name profile_name_from_edge shortcuts_on_desktop url_dashPart
url_shortcuts_on_desktop vlc_config vscode_config
"""
# These take one argument, and that server always gives two.
_METRICS = """
check_left_panel check_presenter_console_disable check_slide_numbers_color check_slide_orientation_Portrait
check_text_enlarged check_textbox_on_leftside check_triangle_position contains_page_break evaluate_alignment
evaluate_conversion evaluate_spacing has_page_numbers_in_footers is_first_line_centered is_utc_0
"""


def unusable_part(evaluator: Mapping[str, Any]) -> str | None:
    if evaluator.get("func") == "infeasible":  # scored without the server
        return None
    for source in (*_listed(evaluator.get("result")), *_listed(evaluator.get("expected"))):
        if isinstance(source, dict) and source.get("type") in _GETTERS.split():
            return f"getter {source['type']}"
    return next((f"metric {name}" for name in _listed(evaluator.get("func")) if name in _METRICS.split()), None)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
