"""The requests in flight in vLLM: their sampling parameters, their outputs, and their end.

vLLM's own grammars would report log-probs of the masked distribution, which the learner does not compute. So a reply
with forced tokens is several requests to vLLM, each of which goes on from the one before through the prefix cache.
"""

from typing import Any

from rollmesh.engines.reply import Reply, Vocabulary
from rollmesh.engines.vllm_images import prompt_with_images
from rollmesh.models.image_processor import Processor
from rollmesh.models.info import ModelInfo
from rollmesh.rollout.schedule import derive_seed
from rollmesh.types import Completion, Request


class VllmRequests:
    def __init__(self, engine: Any, model: ModelInfo) -> None:
        self._engine = engine
        self._vocabulary = Vocabulary(model)
        self._processor = Processor(model) if model.image_token else None
        self._flying: dict[str, tuple[Reply, Any]] = {}  # each with its adapter

    def add(self, key: str, request: Request, lora: Any) -> None:
        reply = Reply(request, self._vocabulary)
        _force_certain_tokens(reply)
        self._flying[key] = reply, lora
        self._submit(key, request.seed)

    def abort(self, key: str) -> None:
        del self._flying[key]
        self._engine.abort_request([key])

    def step(self) -> dict[str, Completion]:
        finished = {}
        for output in self._engine.step():
            key, (result,) = output.request_id, output.outputs
            reply, _ = self._flying[key]
            in_step = _follow(reply, result)
            if not output.finished and (reply.done or not in_step):
                self._engine.abort_request([key])
            if reply.done or (output.finished and in_step):
                finished[key] = reply.completion()
                del self._flying[key]
            elif not in_step:
                self._submit(key, _further_seed(reply))
        return finished

    def pause(self) -> dict[str, int]:
        """vLLM's own pause would keep each request's adapter, which a load replaces."""
        from rollmesh.engines.vllm_compat import unreported_outputs

        for output in unreported_outputs(self._engine):
            _follow(self._flying[output.request_id][0], *output.outputs)
        self._engine.abort_request(list(self._flying))
        return {key: reply.drawn for key, (reply, _) in self._flying.items()}

    def resume(self, lora: Any) -> None:
        for key, (reply, _) in self._flying.items():
            self._flying[key] = reply, lora
            self._submit(key, _further_seed(reply))

    def _submit(self, key: str, seed: int) -> None:
        """Ask for the rest of the reply; or, where it has choices, for one of those."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        reply, lora = self._flying[key]
        request = reply.request
        parameters = SamplingParams(
            max_tokens=1 if reply.choices else request.max_tokens - len(reply.ids),
            allowed_token_ids=reply.choices or None,
            temperature=request.temperature,
            seed=seed,
            logprobs=0,
            ignore_eos=True,
            stop_token_ids=list(self._vocabulary.model.stop_ids),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if request.stop or request.grammar else RequestOutputKind.FINAL_ONLY,
        )
        prompt = self._prompt(request)
        prompt = {**prompt, "prompt_token_ids": [*prompt["prompt_token_ids"], *reply.ids]}
        self._engine.add_request(key, prompt, parameters, lora_request=lora)

    def _prompt(self, request: Request) -> dict[str, Any]:
        if self._processor and request.images:
            return prompt_with_images(self._engine, self._processor, request)
        return {"type": "token", "prompt_token_ids": request.prompt}


def _further_seed(reply: Reply) -> int:
    """The first would repeat the noise of earlier draws."""
    return derive_seed(reply.request.seed, len(reply.ids), len(reply.choices))


def _follow(reply: Reply, result: Any) -> bool:
    """Hand vLLM's new tokens to the reply. Returns whether vLLM's request can go on as it is."""
    for token, options in zip(result.token_ids, result.logprobs or (), strict=True):
        if reply.choices:
            reply.force(token)
        elif reply.take(token, options[token].logprob) and not (reply.choices or reply.done):
            continue
        _force_certain_tokens(reply)
        return False
    return True


def _force_certain_tokens(reply: Reply) -> None:
    while len(reply.choices) == 1:
        reply.force(reply.choices[0])
