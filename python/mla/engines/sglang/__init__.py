"""The plug-in behind SGLang's `--attention-backend mla_kernels`. It imports SGLang only when SGLang calls it."""

from collections.abc import Callable
from typing import Any

from mla._layer import PAGE_SIZE
from mla._model import is_sparse
from mla.engines._release import is_served

NAME = "mla_kernels"


def register() -> None:
    if not is_served("sglang"):
        return
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_create)
    register_resolution_hook("handle_missing_default_values")(_resolve)
    register_resolution_hook("handle_speculative_decoding")(_resolve_drafts)
    factory = "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend"
    HookRegistry.register(factory, _create_for_drafts, HookType.AROUND)


def _create(runner: Any) -> Any:
    from mla.engines.sglang.dense import Backend

    return Backend(runner)


def _create_for_drafts(
    create: Callable[..., Any], factory: Any, option: str, makers: dict[str, Any], *rest: Any, **more: Any
) -> Any:
    """SGLang picks two back ends for a draft model, from closed lists: one for its steps, and one that can prefill."""
    from sglang.srt.runtime_context import attention_backends

    def make() -> tuple[str, Any]:
        from mla.engines.sglang.dense import DraftSteps

        return NAME, DraftSteps(factory.draft_model_runner, factory.speculative_num_steps)

    if more.get("stamps_children"):
        makers = makers | {NAME: make}
    elif attention_backends()[1] == NAME:
        option = "prefill_attention_backend"
    return create(factory, option, makers, *rest, **more)


def _resolve(arguments: Any, previous: Callable[[Any], None]) -> None:
    """Takes decode alone, so that SGLang chooses for prefill as it would have."""
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view, use_mla_backend
    from sglang.srt.arg_groups.overrides import declare_resolution

    previous(arguments)
    given = resolved_view(arguments)
    if NAME in (given.prefill_attention_backend, given.speculative_draft_attention_backend):
        raise ValueError(f"{NAME} has no prefill: name it in --attention-backend or --decode-attention-backend")
    if (given.decode_attention_backend or given.attention_backend) != NAME:
        if given.attention_backend == NAME:
            raise ValueError(f"{NAME} has no prefill, and --decode-attention-backend gives decode to another")
        return
    model = model_config_of(arguments)
    refused = {
        "a sparse model": is_sparse(model.hf_text_config.to_dict()),
        "a model without latent attention": not use_mla_backend(arguments),
        "--dcp-size": given.dcp_size > 1,
        "--enable-unified-memory": given.enable_unified_memory,
        f"--kv-cache-dtype {given.kv_cache_dtype}": given.kv_cache_dtype
        not in ("auto", "bf16", "bfloat16", "fp8_e4m3"),
    }
    _refuse(refused)
    declare_resolution(
        arguments,
        NAME,
        attention_backend=None if given.attention_backend == NAME else given.attention_backend,
        decode_attention_backend=NAME,
        page_size=given.page_size or PAGE_SIZE,
        speculative_attention_mode="decode",
    )


def _resolve_drafts(arguments: Any, previous: Callable[[Any], None]) -> None:
    """`mla.decode` masks a chain of drafts, and no tree."""
    from sglang.srt.arg_groups.model_override_base import resolved_view

    given = resolved_view(arguments)
    ours = given.decode_attention_backend == NAME and given.speculative_algorithm is not None
    if ours:
        name = given.speculative_algorithm.upper()
        _refuse({f"--speculative-algorithm {name}": name not in ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")})
    previous(arguments)
    if ours:
        given = resolved_view(arguments)
        _refuse(
            {
                "--speculative-eagle-topk above 1": given.speculative_eagle_topk > 1,
                "--enable-multi-layer-eagle": given.enable_multi_layer_eagle,
                "--speculative-adaptive": given.speculative_adaptive,
            }
        )


def _refuse(reasons: dict[str, bool]) -> None:
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(f"{NAME} does not serve {reason} in SGLang")
