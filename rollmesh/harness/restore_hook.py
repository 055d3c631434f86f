"""Runs a machine's restore hook: the user's own command that undoes what the last episode left."""

import asyncio
import json
import os
import re
import signal
import tempfile
from contextlib import suppress

from rollmesh.config.schema import Machine
from rollmesh.errors import EnvFault

# The lock fences a holder by killing its process, and a hook that outlived it would restore the machine under the next
# episode. So a watcher in the hook's process group reads our pipe, and kills the group if that closes unannounced.
_WATCHED = 'exec 3<&0; ( (read -r _ <&3 || kill -s KILL 0) & ); exec "$@" </dev/null 3<&-'
_MAX_VARIABLE = 100_000  # bytes; Linux starts no process with one over 128 KiB
_TAIL = 300


async def restore(machine: Machine) -> None:
    """Cancelling this kills the hook and all that it started."""
    if not machine.restore:
        return
    command = ["/bin/sh", "-c", machine.restore] if isinstance(machine.restore, str) else machine.restore
    ends = os.pipe()
    # Output goes to a file: a tunnel that the hook leaves running would keep a pipe open.
    with open(ends[0], "rb") as watched, open(ends[1], "wb", buffering=0) as lifeline, tempfile.TemporaryFile() as log:
        hook = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _WATCHED, "restore", *command),
            stdin=watched,
            stdout=log,
            stderr=log,
            env=os.environ | _variables(machine),
            start_new_session=True,
        )
        try:
            if await hook.wait() == 0:
                lifeline.write(b"\n")
                return
        finally:
            if hook.returncode != 0:
                with suppress(ProcessLookupError):
                    os.killpg(hook.pid, signal.SIGKILL)
                await hook.wait()
        log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL))
        said = " ".join(log.read().decode(errors="replace").split())
    raise EnvFault(f"the hook ended with status {hook.returncode}" + (f": {said}" if said else ""))


def _variables(machine: Machine) -> dict[str, str]:
    variables = {"ROLLMESH_MACHINE": machine.name, "ROLLMESH_MACHINE_CONFIG": json.dumps(machine.config, default=str)}
    for key, value in machine.config.items():
        if isinstance(value, str | int | float):
            variables[f"ROLLMESH_CONFIG_{re.sub('[^A-Z0-9]', '_', str(key).upper())}"] = str(value)
    return {key: text for key, text in variables.items() if len(text.encode()) < _MAX_VARIABLE and "\0" not in text}
