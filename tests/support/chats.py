"""Environments whose episodes make every kind of chat data."""

import PIL.Image

from rollmesh import Env, Observation, Outcome

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
COLOURS = [(255, 0, 0), (0, 0, 255)]


class Errand(Env):
    """Two turns, with a tool's answer between them. It succeeds on even rows."""

    @classmethod
    def size(cls, config):
        return 20

    def tools(self):
        return [TOOL]

    async def reset(self, seed):
        self.seed, self.turns = seed, 0
        return Observation(f"Fetch {seed}.")

    async def step(self, reply):
        self.turns += 1
        done = self.turns == 2
        answer = Observation("Thanks." if done else "Shelf é.", role="tool")
        return Outcome(answer, float(done), done, success=done and self.seed % 2 == 0)


class Gallery(Env):
    """Shows one picture within its text, then one with no place given."""

    async def reset(self, seed):
        self.begun = False
        return Observation("Is <image> red?", [PIL.Image.new("RGB", (60, 60), COLOURS[0])])

    async def step(self, reply):
        done, self.begun = self.begun, True
        return Outcome(Observation("And this?", [PIL.Image.new("RGB", (60, 60), COLOURS[1])]), 1.0, done, done)
