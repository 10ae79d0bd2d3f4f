"""What the pinned llama.cpp can do with each architecture. No function of its own reports this.

Asking for a tap or an MTP layer that is missing aborts the process.
"""

# src/models: those whose graphs set t_layer_inp
TAPPED = frozenset({
    "bailingmoe3", "clover_moe", "deepseek4", "deepseek41", "flint", "gemma4", "gpt-oss", "granite",
    "granite_swa", "granitehybrid", "granitemoe", "graniteswitch", "hunyuan_vl", "k2-horizon",
    "lfm2", "lfm2moe", "lfm3", "llama", "maion-coder", "mimo2", "minimax-01", "minimax-m2",
    "minimax-m3", "mistral-large4", "muse-glimmer", "muse-spark", "nanbeige", "nemotron_h",
    "nemotron_h_moe", "qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen3next", "qwen3vl",
    "qwen4exp", "ricursive", "sensenova_u1", "zaya1",
})  # fmt: skip
TAPPED_AFTER_THE_LAST_LAYER = frozenset(
    {"deepseek4", "mimo2", "minimax-m3", "mistral-large4", "nemotron_h", "nemotron_h_moe"}
)
WITH_FINAL_STATE_AS_A_TAP = frozenset({"gpt-oss"})  # Theirs is taken before the last norm.

# src/models: those that build LLM_GRAPH_TYPE_DECODER_MTP
WITH_SEVERAL_MTP_LAYERS = frozenset({"hy_v3", "mimo2", "step35"})
WITH_MTP = WITH_SEVERAL_MTP_LAYERS | {
    "bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe",
    "glm5-next", "mellum", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp",
    "xing4_0",
}  # fmt: skip
# These give a state for every row of a batch. Asked for only their outputs', they give the first
# rows'. The others must be asked for only their outputs'.
WITH_MTP_STATES_FOR_ALL_ROWS = frozenset({
    "bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "glm-dsa", "glm4moe", "hy_v3", "mellum",
    "qwen35", "qwen35moe", "xing4_0",
})  # fmt: skip

# src/llama-arch.cpp: llm_arch_supports_rs_rollback
WITH_SNAPSHOTS = frozenset({
    "bailingmoe3", "clover_moe", "deepseek4", "deepseek41", "glm5-next", "inkling2",
    "inkling2_loop", "kimi-k3", "kimi-k31", "lfm2", "lfm2moe", "lfm3", "nemotron_h",
    "nemotron_h_moe", "qwen35", "qwen35moe", "qwen4exp",
})  # fmt: skip
