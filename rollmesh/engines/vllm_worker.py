"""Runs in each of vLLM's workers, which import it for `WeightLoader` before they load the model."""

from rollmesh.engines.vllm_compat import WeightLoader as WeightLoader
from rollmesh.engines.vllm_compat import use_live_weights_on_cpu

use_live_weights_on_cpu()
