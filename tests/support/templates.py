"""Real chat templates, from TRL's package, and a model that says what a test tells it to."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollmesh.config import Task
from rollmesh.models.info import ModelInfo
from rollmesh.rollout.chat import Chat
from rollmesh.rollout.conversation import Conversation
from rollmesh.rollout.render import Renderer
from rollmesh.types import Completion, GroupSpec, Observation, Outcome
from rollmesh.web.openai.request import parse_request

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
_MARKS = re.compile(r"<\|[^<>\s']+>|<\w+\|>|<｜[^<>\s]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>")  # noqa: RUF001
_PARTS = "idefics", "llava", "smolvlm"  # these take nothing but lists of parts


def published(name):
    return (FOLDER / f"{name}.jinja").read_text()


def applied(source, messages, tools=None, prompting=True, **variables):
    """What `apply_chat_template` gives, which hands its arguments to this function."""
    from transformers.utils.chat_template_utils import render_jinja_template

    options = {"chat_template": source, "add_generation_prompt": prompting, **VARIABLES, **variables}
    return render_jinja_template([messages], tools, **options)[0][0]


class Scripted:
    """Its tokens are bytes, the template's marks and "sky", which it spells in bytes, so that encoding again shows."""

    def __init__(self, name, source=None, **variables):
        self.source, self.in_parts = source or published(name), name.startswith(_PARTS)
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_tokens(["sky"])
        self.tokenizer.add_special_tokens(["</s>", "<s>", "<image>", *sorted(set(_MARKS.findall(self.source)))])
        self.end = self.tokenizer.token_to_id("</s>")
        image_token = "<image>" if self.in_parts else None
        fields = self.tokenizer.to_str(), self.source, VARIABLES | variables, (self.end,), 10**6
        self.info = ModelInfo(name, "", *fields, image_token=image_token)
        self.renderer = Renderer(self.info)
        self.chat = Chat(self, self.renderer, GroupSpec("", 0, 0, 1, 10**4, 1.0), 0, 0)
        self._conversation = Conversation(Task(env="none"), self.chat)
        self.replies, self.contexts = [], []

    def spell(self, text):
        return tuple(token for piece in re.split("(?<=s)(?=ky)", text) for token in self.tokenizer.encode(piece).ids)

    def text(self, ids):
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)

    def marks(self, ids):
        return [token for token in ids if token >= self.end]

    async def sample(self, request, affinity=0):
        self.contexts.append(request.prompt)
        ids = (*self.spell(self.replies[request.turn]), self.end)
        return Completion(ids, (-1.0,) * len(ids), 0)

    async def answer(self, reply, messages, **options):
        """The body of the chat API's response, where the model says `reply`."""
        self.replies.append(reply)
        request = parse_request(json.dumps({"messages": messages, **options}).encode())
        answer = await self._conversation.reply(Observation("", request=request))
        self._conversation.settle(Outcome(Observation("")))
        return answer.body

    async def say(self, reply, messages, **options):
        return (await self.answer(reply, messages, **options))["choices"][0]["message"]
