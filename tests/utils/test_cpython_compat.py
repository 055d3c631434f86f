"""Each test fails when Python changes a part that the language does not promise."""

import threading
import time
import traceback

from rollmesh.utils.cpython_compat import caller_frame, filter_writes, raise_in_thread


def test_a_function_finds_the_frame_of_its_caller():
    def called():
        return caller_frame()

    assert called().f_locals["called"] is called


def test_a_busy_thread_raises_what_it_is_told_to():
    spinning, raised, deadline = threading.Event(), [], time.monotonic() + 10

    def spin():
        try:
            while time.monotonic() < deadline:
                spinning.set()
        except SystemExit as error:
            raised.append(error)

    (thread := threading.Thread(target=spin)).start()
    spinning.wait()
    raise_in_thread(thread, SystemExit)
    thread.join()
    assert len(raised) == 1


def test_every_way_of_writing_text_passes_the_filter_once(tmp_path):
    with (tmp_path / "log").open("w") as stream:
        for change in [lambda text: text.replace("a", "aa")] * 2:
            filter_writes(stream, change)
        assert stream.write("a\n") == 2
        print("a", file=stream)
        stream.writelines(["a\n"])
        traceback.print_exception(OSError("a"), file=stream)
    assert (tmp_path / "log").read_text() == "aa\naa\naa\nOSError: aa\n"
