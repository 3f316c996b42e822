"""Runs the engines' GPU wheels on a CPU, with none of their compiled kernels. Each process loads it as a plug-in."""

# Without these, the engines open a socket to a public address to learn their own, and report their use.
OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def vllm_platform():
    return "engine_rig.vllm_cpu.Platform"
