"""The plug-in behind `vllm serve MODEL --attention-backend MLA_KERNELS`. It imports vLLM only when vLLM calls it."""

import copy
import functools
from typing import Any

from mla.engines._release import is_served

DENSE, SPARSE = "MLA_KERNELS", "MLA_KERNELS_SPARSE"
_CLASSES = {DENSE: f"{__name__}.dense.Backend", SPARSE: f"{__name__}.sparse.Backend"}
_V32, _V32_DRAFT = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"), "DeepseekV32MTPModel"
_V4, _V4_DRAFTS = "DeepseekV4ForCausalLM", ("DeepSeekV4MTPModel", "DSparkDraftModel")


def register() -> None:
    """May be called more than once."""
    if not is_served("vllm"):
        return
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if DENSE in AttentionBackendEnum.__members__:
        return
    for name, path in _CLASSES.items():
        register_backend(name, path)
        # A spawned worker unpickles its config before it loads any plug-in.
        AttentionBackendEnum[name].__reduce_ex__ = lambda _protocol, name=name: (_member, (name,))

    # vLLM has no hook that sees both the model and the chosen back end before the layers are made.
    verify = VllmConfig.try_verify_and_update_config

    @functools.wraps(verify)
    def choose_and_verify(config: Any) -> None:
        chosen = config.attention_config.backend
        if config.model_config is not None and chosen is not None and chosen.name in _CLASSES:
            config.attention_config = copy.copy(config.attention_config)  # a draft model may share it
            config.attention_config.backend = _member(_choose(config))
        verify(config)

    VllmConfig.try_verify_and_update_config = choose_and_verify


def is_chosen(config: Any) -> bool:
    """Whether a sparse model's layers are ours. One process may load several models."""
    chosen = config.attention_config.backend
    return chosen is not None and chosen.name == SPARSE


def _member(name: str) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[name]


def _choose(config: Any) -> str:
    """To vLLM a back end is either dense or sparse. It raises for models that would ignore the choice in silence."""
    from vllm.platforms import current_platform

    from mla._model import is_sparse, is_v4

    model = config.model_config.hf_text_config.to_dict()
    if not (is_sparse(model) or is_v4(model)):
        return DENSE
    if is_v4(model):
        _adopt_v4(config, "v4_rocm" if current_platform.is_rocm() else "v4")
    elif current_platform.is_rocm():
        _adopt_on_rocm(config)
    return SPARSE


def _adopt_on_rocm(config: Any) -> None:
    name = config.model_config.architecture
    if name not in (*_V32, _V32_DRAFT):
        raise ValueError(f"{DENSE} cannot serve {name} on ROCm, where vLLM binds its layers to aiter")
    if config.cache_config.cache_dtype == "fp8_ds_mla":  # on gfx942 vLLM would fill those rows with another encoding
        raise ValueError(f"{DENSE} has no fp8_ds_mla cache on ROCm: use --kv-cache-dtype fp8")
    if name in _V32:
        config.model_config.model_class_overrides.setdefault(name, f"{__name__}.v32_rocm:{_V32[0]}")


def _adopt_v4(config: Any, module: str) -> None:
    """V4's layers never ask a back end what it supports."""
    from vllm import envs

    name = config.model_config.architecture
    if name not in (_V4, *_V4_DRAFTS):
        raise ValueError(f"{DENSE} serves {_V4}, but not {name}")
    if envs.VLLM_BATCH_INVARIANT:
        raise ValueError(f"{DENSE} has no batch invariance for a sparse model")
    config.model_config.model_class_overrides.setdefault(_V4, f"{__name__}.{module}:{_V4}")
