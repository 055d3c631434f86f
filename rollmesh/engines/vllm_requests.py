"""The requests in flight in vLLM: their sampling parameters, their outputs, and their end."""

from typing import Any

from rollmesh.engines.reply import Reply, Vocabulary
from rollmesh.models.image_processor import decoded
from rollmesh.models.info import ModelInfo
from rollmesh.types import Completion, Request


class VllmRequests:
    def __init__(self, engine: Any, model: ModelInfo) -> None:
        self._engine = engine
        self._vocabulary = Vocabulary(model)
        self._replies: dict[str, Reply] = {}

    def add(self, key: str, request: Request, lora: Any) -> None:
        self._engine.add_request(key, self._prompt(request), self._parameters(request), lora_request=lora)
        self._replies[key] = Reply(request, self._vocabulary)

    def abort(self, key: str) -> None:
        del self._replies[key]
        self._engine.abort_request([key])

    def step(self) -> dict[str, Completion]:
        finished = {}
        for output in self._engine.step():
            key, (result,) = output.request_id, output.outputs
            reply = self._replies[key]
            for token, options in zip(result.token_ids, result.logprobs or (), strict=True):
                if not reply.done:
                    reply.take(token, options[token].logprob)
            if reply.done or output.finished:
                finished[key] = self._replies.pop(key).completion()
                if not output.finished:
                    self._engine.abort_request([key])
        return finished

    def _parameters(self, request: Request) -> Any:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        return SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            seed=request.seed,
            logprobs=0,
            ignore_eos=True,
            stop_token_ids=list(self._vocabulary.model.stop_ids),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if request.stop else RequestOutputKind.FINAL_ONLY,
        )

    def _prompt(self, request: Request) -> Any:
        from rollmesh.engines.vllm_compat import render_with_images

        if not request.images:
            return {"type": "token", "prompt_token_ids": list(request.prompt)}
        raw = {
            "prompt_token_ids": list(request.prompt),
            "multi_modal_data": {"image": [decoded(image) for image in request.images]},
            "multi_modal_uuids": {"image": [image.digest for image in request.images]},
        }
        return render_with_images(self._engine, raw)
