"""Lists what a release offered, from its source: `python -m tests.support.release COMMIT > tests/fixtures/names-N.txt`.

A line is a module, or beneath it a name with a space before it: `name`, `Class.member` or `function(parameters)`.
"""

import ast
import subprocess
import sys

_FOLDERS = "rollmesh", "actors", "cluster", "jobs", "serve"


def _git(*arguments):
    return subprocess.check_output(["git", *arguments], text=True)


def _parameters(function, is_method):
    is_static = any(ast.unparse(decorator) == "staticmethod" for decorator in function.decorator_list)
    positional = [parameter.arg for parameter in function.args.args][is_method and not is_static :]
    required = len(positional) - len(function.args.defaults)
    names = [name + "=" * (place >= required) for place, name in enumerate(positional)]
    keywords = zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)
    named = [parameter.arg + "=" * bool(default) for parameter, default in keywords]
    return ",".join([*names, "*", *named] if named else names)


def _names(body, owner=""):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and (
            node.name[0] != "_" or node.name == "__init__"
        ):
            is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
            yield owner + node.name + ("" if is_property else f"({_parameters(node, bool(owner))})")
        elif isinstance(node, ast.ClassDef) and node.name[0] != "_" and not owner:
            yield node.name
            yield from _names(node.body, f"{node.name}.")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                for name in (part.id for part in ast.walk(target) if isinstance(part, ast.Name)):
                    if name == "__all__":
                        yield from ast.literal_eval(node.value)
                    elif name[0] != "_" and name != "log" and not (len(name) == 1 and not owner):
                        yield owner + name


def main(commit):
    for path in _git("ls-tree", "-r", "--name-only", commit, *_FOLDERS).split():
        if path.endswith(".py") and not path.endswith("__main__.py"):
            module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            print(module if module.startswith("rollmesh") else f"rollmesh.{module}")
            for name in dict.fromkeys(_names(ast.parse(_git("show", f"{commit}:{path}")).body)):
                print(f" {name}")


if __name__ == "__main__":
    main(sys.argv[1])
