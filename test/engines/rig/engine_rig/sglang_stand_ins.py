"""Makes SGLang on a CPU use the back end as it would on a GPU."""

from unittest import mock

from engine_rig import spy

CAPTURED_REQUESTS = 2
DRAFTS = "sglang.srt.speculative.draft_utils.DraftBackendFactory"


def install():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    spy.install()
    HookRegistry.register("mla.engines.sglang.dense.Backend.__init__", _adapt, HookType.AFTER)
    configure = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator.configure"
    HookRegistry.register(configure, _allow_fp8, HookType.AROUND)
    # It would look for an MTP layer, with experts, in a model that is to draft as it is.
    HookRegistry.register("sglang.srt.configs.model_config.ModelConfig._config_draft_model", _skip, HookType.AROUND)
    HookRegistry.register(f"{DRAFTS}._create_backend", _offer_torch_native, HookType.AROUND)


def _offer_torch_native(create, factory, option, makers, *rest, **more):
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    makers = makers | {"torch_native": lambda: ("torch_native", TorchNativeAttnBackend(factory.draft_model_runner))}
    return create(factory, option, makers, *rest, **more)


def _skip(*_):
    pass


def _allow_fp8(configure, *arguments, **options):
    """SGLang refuses an fp8 latent cache on a CPU, where its own kernels read none."""
    from sglang.srt.platforms import current_platform

    with mock.patch.object(current_platform, "is_cpu", return_value=False):
        return configure(*arguments, **options)


def _adapt(_result, backend, *_):
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    backend.init_cuda_graph_state(CAPTURED_REQUESTS, CAPTURED_REQUESTS)
    # This prefill reads its keys from the cache, so it needs the absorbed form.
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: handlers.AttnForwardMethod.MLA)
