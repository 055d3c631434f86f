"""WAA's in-VM server, on port 5000. It keeps the original's habits: every error, even a wrong route, is a 500."""

from collections.abc import Callable
from dataclasses import asdict
from urllib.parse import parse_qs

from rollmesh.envs.waa.practice import programs
from rollmesh.envs.waa.practice.gui import Gui
from rollmesh.envs.waa.practice.machine import PracticeMachine
from rollmesh.envs.waa.practice.script import interpret
from rollmesh.envs.waa.practice.wire import Reply, WireRequest

NOT_FOUND = (
    "404 Not Found: The requested URL was not found on the server. "
    "If you entered the URL manually please check your spelling and try again."
)
NOT_ALLOWED = "405 Method Not Allowed: The method is not allowed for the requested URL."
BROKEN = (
    "500 Internal Server Error: The server encountered an internal error and was unable to complete your request. "
    "Either the server is overloaded or there is an error in the application."
)


class VmApi:
    def __init__(self, machine: PracticeMachine) -> None:
        self._machine, self._gui = machine, Gui(machine)
        width, height = machine.size
        self._routes: dict[str, tuple[str, Callable[[WireRequest], Reply]]] = {
            "/probe": ("GET", lambda _: (200, {"status": "Probe successful", "message": "Service is operational"})),
            "/platform": ("GET", lambda _: (200, "Linux")),
            "/screenshot": ("GET", lambda _: (200, machine.screenshot())),
            "/screen_size": ("POST", lambda _: (200, {"width": width, "height": height})),
            "/cursor_position": ("GET", lambda _: _error(BROKEN)),
            "/accessibility": ("GET", self._accessibility),
            "/execute_windows": ("POST", self._execute_windows),
            "/execute": ("POST", self._execute),
            "/file": ("POST", self._file),
            "/setup/execute": ("POST", self._execute),
            "/setup/launch": ("POST", self._launch),
            "/setup/open_file": ("POST", self._open_file),
            "/setup/activate_window": ("POST", self._activate_window),
            "/setup/create_folder": ("POST", lambda _: _done("Folder created")),  # paths are only names here
            "/setup/create_file": ("POST", self._create_file),
            "/setup/recycle": ("POST", self._recycle),
            "/setup/close_all": ("POST", self._close_all),
            "/revert_to_snapshot": ("POST", lambda _: (501, {"error": "Restore snapshot no implemented"})),
            "/restore": ("POST", self._restore),  # not WAA's: it stands in for a hypervisor
        }

    def __call__(self, request: WireRequest) -> Reply:
        if request.path not in self._routes:
            return _error(NOT_FOUND)
        method, handler = self._routes[request.path]
        if request.method != method:
            return _error(NOT_ALLOWED)
        try:
            return handler(request)
        except KeyError as error:
            return _error(f"the request needs a JSON object with {error}")
        except Exception as error:
            return _error(str(error))

    def _accessibility(self, request: WireRequest) -> Reply:
        if request.query.get("backend", "win32") not in ("uia", "win32"):
            return _error("backend must be uia or win32", 400)
        return 200, {"AT": self._machine.accessibility()}

    def _execute_windows(self, request: WireRequest) -> Reply:
        printed = interpret(request.json["command"], self._gui)
        return _error(printed) if "error" in printed.lower() else (200, {"status": "success"})

    def _execute(self, request: WireRequest) -> Reply:
        return 200, {"status": "success", **asdict(programs.run(self._machine, request.json["command"]))}

    def _file(self, request: WireRequest) -> Reply:
        path = parse_qs(request.body.decode()).get("file_path", [""])[0]
        content = self._machine.files.get(path)
        return (404, {"error": "File not found"}) if content is None else (200, content)

    def _launch(self, request: WireRequest) -> Reply:
        programs.run(self._machine, command := request.json["command"])
        return 200, f"{command} launched successfully"

    def _open_file(self, request: WireRequest) -> Reply:
        path = request.json["path"]
        if path not in self._machine.files:
            return 404, f"File not found: {path}"
        programs.open_editor(self._machine, path, self._machine.files[path].decode(errors="replace"))
        return 200, "File opened successfully"

    def _activate_window(self, request: WireRequest) -> Reply:
        name, app = request.json["window_name"], self._machine.app
        if app and (name == app.title if request.json.get("strict") else name.lower() in app.title.lower()):
            return 200, "Window activated successfully"
        return 404, f"Window {name} not found"

    def _create_file(self, request: WireRequest) -> Reply:
        self._machine.files[request.json["path"]] = request.json.get("content", "").encode()
        return _done("File created")

    def _recycle(self, request: WireRequest) -> Reply:
        if self._machine.files.pop(request.json["path"], None) is None:
            return _error("File not found", 400)
        return _done("File recycled")

    def _close_all(self, request: WireRequest) -> Reply:
        self._machine.show(None)
        return _done("All windows closed")

    def _restore(self, request: WireRequest) -> Reply:
        self._machine.restore()
        self._gui.fail_safe = True
        return _done("Machine restored")


def _done(message: str) -> Reply:
    return 200, {"status": "success", "message": message}


def _error(message: str, status: int = 500) -> Reply:
    return status, {"status": "error", "message": message}
