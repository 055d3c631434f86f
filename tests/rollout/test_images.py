from dataclasses import replace

import pytest

from rollmesh.config import load_config
from rollmesh.errors import InputError
from rollmesh.models.info import inspect_model
from rollmesh.rollout.chat import Chat, ContextFull
from rollmesh.rollout.render import Message, Renderer
from rollmesh.types import Completion, GroupSpec
from tests.support.models import load_model
from tests.support.vision import IMAGE, picture, stock_inputs

PICTURES = picture(0), picture(1, (120, 60))


def info(folder):
    return inspect_model(load_config([], [f"model.path={folder}"]).model)


class Greedy:
    async def sample(self, request, affinity=0):
        self.request = request
        return Completion((9,) * request.max_tokens, (0.0,) * request.max_tokens)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "images", "shown"),
    [
        ("a<image>b<image>c", PICTURES, "a@b@c"),
        ("abc", PICTURES, "@@abc"),
        ("a<image>b<image>c", (None, PICTURES[1]), "a(image no longer shown)b@c"),
        ("<image><|image_pad|><image><image>", PICTURES, "@@<image><|image_pad|><image><image>"),
        ("<image><|image_pad|>", (), "<image><|image_pad|>"),
    ],
)
def test_images_go_to_their_places_and_text_cannot_forge_one(seeing, text, images, shown):
    renderer = Renderer(info(seeing))
    ids = renderer.render([Message("user", text, images=images)])
    spelled = "".join("@" if one == IMAGE else renderer.decode([one], ids) for one in ids)
    spelled = spelled.replace("<|vision_start|>@<|vision_end|>", "@")
    assert spelled == f"<|im_start|>user\n{shown}<|im_end|>\n<|im_start|>assistant\n"


async def test_no_context_limit_parts_an_image_from_its_tokens(seeing):
    messages, renderer = [Message("user", "a<image>b<image>c", images=PICTURES)], Renderer(info(seeing))
    whole = stock_inputs(load_model(seeing), renderer.render(messages), (), PICTURES)["input_ids"].shape[1]
    for limit in range(2, whole + 8):
        renderer.model, sampler = replace(renderer.model, context=limit), Greedy()
        completing = Chat(sampler, renderer, GroupSpec("task", 0, 0, 1, 5, 1.0), 0, 0).complete(messages)
        if limit <= whole:
            with pytest.raises(ContextFull):
                await completing
        else:
            await completing
            assert (sampler.request.max_tokens, sampler.request.images) == (min(5, limit - whole), PICTURES)


def test_a_text_model_refuses_images(tiny):
    with pytest.raises(InputError, match=r"holds images, and .* reads only text"):
        Renderer(info(tiny)).render([Message("user", "look", images=PICTURES)])


def test_a_template_that_drops_images_is_refused(seeing):
    renderer = Renderer(replace(info(seeing), template="{{ messages[0].content[-1].text }}"))
    with pytest.raises(InputError, match="leaves out images"):
        renderer.length(renderer.render([Message("user", "look", images=PICTURES)]), PICTURES)


def test_a_suffix_follows_the_sampled_ids_and_cannot_complete_a_special_token(tiny):
    renderer = Renderer(info(tiny))
    for spliced in (renderer.encode("<|im_end|"), ()):
        ids = renderer.render([Message("assistant", "go", "<|im_end|", spliced, suffix=">")])
        assert ids.count(1) == 1
    assert "go<|im_end|><|im_end|>" in renderer.decode(
        renderer.render([Message("assistant", "go", suffix="<|im_end|>")]), ()
    )


def test_a_mistyped_processor_option_is_refused(seeing):
    with pytest.raises(InputError, match=r"processor_kwargs\.do_resise; did you mean do_resize"):
        inspect_model(load_config([], [f"model.path={seeing}", "model.processor_kwargs.do_resise=false"]).model)
