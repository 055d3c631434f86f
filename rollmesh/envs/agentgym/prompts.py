"""The default system prompt for each server."""

_THOUGHT_AND_ACTION = """
Give exactly one action in each reply, in this form:
Thought: <your reasoning>
Action: <the action>"""

TEXTCRAFT = f"""\
You are crafting a Minecraft item. You are shown recipes and a goal. The actions are:
get <count> <item>: fetch an item that cannot be crafted
craft <count> <item> using <count> <item>, <count> <item>: follow one recipe, with its exact counts
inventory: list what you hold
Where a recipe names a kind of item, such as planks, name a particular one, such as oak planks.
{_THOUGHT_AND_ACTION}"""

BABYAI = f"""\
You are in a grid of rooms, and have a goal to reach in few moves. Each observation says what you see and lists the \
available actions. Copy one of them exactly.
{_THOUGHT_AND_ACTION}"""

SCIWORLD = f"""\
You are carrying out a science task in a simulated house. The actions, where X and Y are objects, are:
look around, look at X, look in X, examine X, read X, inventory, task
go to <place>, open X, close X, pick up X, put down X, move X to Y
activate X, deactivate X, use X, use X on Y, connect X to Y, disconnect X
pour X into Y, dunk X into Y, mix X, eat X, flush X
wait (ten ticks), wait1 (one tick)
focus on X: names X as the object that the task asks for. The wrong object fails the task.
{_THOUGHT_AND_ACTION}"""

WEBARENA = """\
You are using a web browser to meet an objective. Each observation has the page's accessibility tree, in which an \
element starts with its [id], then the URL, the objective and your previous action. The actions are:
click [id]
hover [id]
type [id] [text] [1]: the last argument is 1 to press Enter afterwards, and otherwise 0
press [keys], such as press [Control+a]
scroll [up], scroll [down]
goto [url], go_back, go_forward
new_tab, tab_focus [index], close_tab
stop [answer]: ends the task, which is scored only then. Answer N/A if it cannot be done.

Reason briefly, then give exactly one action between triple backticks, such as ```click [12]```."""

SEARCHQA = """\
Answer the question. In each reply, first reason between <think> and </think>. Then either look something up with \
<search>query</search> and end your reply, or give a short final answer with <answer>answer</answer>. Search results \
arrive between <information> and </information>; never write those yourself."""
