"""A scripted solver for some MiniWoB++ pages. It reads only the text that a model is shown."""

import re

ONE_STEP = "click-button", "click-link", "click-dialog-2", "click-tab", "focus-text"
SEVERAL_STEPS = "enter-text", "click-option", "login-user"
TASKS = (*ONE_STEP, *SEVERAL_STEPS)


def solution(task, page):
    """Every reply of the episode, from its first observation."""
    instruction = page.partition("\n")[0]
    quoted, inputs = re.findall(r'"([^"]*)"', instruction), re.findall(r"\[(\d+)\] input", page)
    match task:
        case "click-button" | "click-link":
            return [f'click "{quoted[0]}"']
        case "click-dialog-2":
            return [f'click "{"Close" if quoted[0] == "x" else quoted[0]}"']
        case "click-tab":
            return [f'click "{instruction.removeprefix("Click on ").removesuffix(".")}"']
        case "focus-text":
            return [f"click {inputs[0]}"]
        case "click-option":
            return [f'click "{instruction.split()[1]}"', 'click "Submit"']
        case "enter-text" | "login-user":
            typing = [f'type {number} "{text}"' for number, text in zip(inputs, quoted, strict=True)]
            return [*typing, f'click "{"Login" if task == "login-user" else "Submit"}"']
