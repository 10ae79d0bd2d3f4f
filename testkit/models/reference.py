"""Forward passes written from each architecture, in float64 and without a cache.

Each head's function takes the settled text and a draft, and scores the token after both.
"""

import llama_cpp
import numpy as np

from localspec.models.generated.heads import BLOCK, CANDIDATES, MASK
from localspec.models.generated.model import EPSILON
from localspec.models.generated.targets import VOCABULARY, WIDTH, WINDOW


def norm(x, gain=1.0):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * gain


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def rope(x, positions, base=10000.0, divisors=1.0):
    """x is [token, head, size], and the two halves of a head turn together."""
    half = x.shape[-1] // 2
    angles = np.outer(positions, base ** (-np.arange(half) / half) / divisors)[:, None]
    first, second, cos, sin = x[..., :half], x[..., half:], np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, first * sin + second * cos], -1)


def attend(q, k, v, visible, scale=None):
    k, v = (each.repeat(q.shape[1] // each.shape[1], axis=1) for each in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * (scale or q.shape[-1] ** -0.5)
    scores = np.where(visible, scores, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    shares /= shares.sum(-1, keepdims=True)
    return (shares @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(len(q), -1)


def heads(x, size):
    return x.reshape(len(x), -1, size)


def causal(count, window=np.inf):
    distance = np.subtract.outer(np.arange(count), np.arange(count))
    return (distance >= 0) & (distance < window)


def layer_of(weights, prefix):
    return {n.removeprefix(prefix): w for n, w in weights.items() if n.startswith(prefix)}


def feed_forward(x, w, activation=silu):
    return (activation(x @ w["ffn_gate"].T) * (x @ w["ffn_up"].T)) @ w["ffn_down"].T


def all_experts(x, w):
    shares = np.exp(x @ w["ffn_gate_inp"].T)
    shares /= shares.sum(-1, keepdims=True)
    parts = [f"ffn_{part}" for part in ("gate", "up", "down")]
    total = feed_forward(x, {part: w[f"{part}_shexp"] for part in parts})
    total *= sigmoid(x @ w["ffn_gate_inp_shexp"])[:, None]
    for expert, share in enumerate(shares.T):
        total += share[:, None] * feed_forward(x, {p: w[f"{p}_exps"][expert] for p in parts})
    return total


def target_states(path, tokens, layers=()):
    """From one pass of a new llama.cpp context: the inputs of `layers`, or else its embeddings."""
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = 512
    params.embeddings, params.n_threads, params.n_threads_batch = True, 1, 1
    context = llama_cpp.llama_init_from_model(model, params)
    depth = llama_cpp.llama_model_n_layer(model)
    for layer in set(layers) - {depth}:
        llama_cpp.llama_set_embeddings_layer_inp(context, layer, True)
    llama_cpp.llama_set_embeddings_nextn(context, depth in layers, False)
    ids = (llama_cpp.llama_token * len(tokens))(*tokens)
    assert llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, len(tokens))) == 0
    parts = [
        llama_cpp.llama_get_embeddings_layer_inp(context, layer)
        if layer < depth
        else llama_cpp.llama_get_embeddings_nextn(context)
        for layer in layers
    ]
    parts = parts or [llama_cpp.llama_get_embeddings(context)]
    states = np.hstack([np.ctypeslib.as_array(part, (len(tokens), WIDTH)) for part in parts])
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return states.astype(np.float64)


def mtp(model, states, text, draft):
    """Layer i, or the only one, makes draft token i. Token t goes with the state before it."""
    first = model.keys["block_count"] - model.keys["nextn_predict_layers"]
    inputs, weights = np.vstack([np.zeros(WIDTH), states[: len(text) - 1]]), model.weights
    for depth in range(len(draft) + 1):
        w = layer_of(weights, f"blk.{min(first + depth, model.keys['block_count'] - 1)}.")
        embedded = norm(weights["token_embd"][[*text, *draft[:depth]]], w["nextn.enorm"])
        x = np.hstack([embedded, norm(inputs, w["nextn.hnorm"])]) @ w["nextn.eh_proj"].T
        h, positions, state = norm(x, w["attn_norm"]), np.arange(len(x)), 1
        q, k, v = (heads(h @ w[f"attn_{part}"].T, 64) for part in "qkv")
        if model.architecture != "hy_v3":  # Each head's query is followed by its gate.
            q, state = q[:, ::2], sigmoid(q[:, 1::2].reshape(len(x), -1))
        q, k = (rope(norm(a, w[f"attn_{n}_norm"]), positions) for a, n in ((q, "q"), (k, "k")))
        x = x + (attend(q, k, v, causal(len(x))) * state) @ w["attn_output"].T
        h = norm(x, w.get("ffn_norm", w.get("post_attention_norm")))
        x = x + (all_experts if "ffn_gate_inp" in w else feed_forward)(h, w)
        inputs = np.vstack([inputs, norm(x[-1], w["nextn.shared_head_norm"])])
    return weights["output"] @ inputs[-1]


def _gemma_block(x, w, positions, divisors, attention):
    q = heads(norm(x, w["attn_norm"]) @ w["attn_q"].T, len(w["attn_q_norm"]))
    attended = attention(rope(norm(q, w["attn_q_norm"]), positions, divisors=divisors))
    x = x + norm(attended @ w["attn_output"].T, w["post_attention_norm"])
    x = x + norm(feed_forward(norm(x, w["ffn_norm"]), w, gelu), w["post_ffw_norm"])
    return x * w.get("layer_output_scale", 1)


def gemma(model, tokens):
    """(the final states, the keys and values of the last windowed and the last full layer)"""
    weights, positions, caches = model.weights, np.arange(len(tokens)), {}
    x = weights["token_embd"][tokens].astype(np.float64) * np.sqrt(WIDTH)
    for layer, slides in enumerate(model.keys["attention.sliding_window_pattern"]):
        w, divisors = layer_of(weights, f"blk.{layer}."), 1 if slides else weights["rope_freqs"]
        h, size = norm(x, w["attn_norm"]), len(w["attn_k_norm"])
        k = rope(norm(heads(h @ w["attn_k"].T, size), w["attn_k_norm"]), positions, 1e4, divisors)
        cache = caches[slides] = k, norm(heads(h @ w["attn_v"].T, size))
        visible = causal(len(x), WINDOW if slides else np.inf)
        x = _gemma_block(x, w, positions, divisors, _reading(cache, visible))
    return norm(x, weights["output_norm"]), caches


def _reading(cache, visible):
    return lambda q: attend(q, *cache, visible, scale=1.0)


def assistant(head, model, text, draft):
    states, caches = gemma(model, text[:-1])
    weights, state, position = head.weights, states[-1], len(text) - 1
    for token in (text[-1], *draft):
        embedded = model.weights["token_embd"][token] * np.sqrt(WIDTH)
        x = np.hstack([embedded, state])[None] @ weights["nextn.pre_projection"].T
        for layer, slides in enumerate(head.keys["attention.sliding_window_pattern"]):
            visible = position - np.arange(position) < (WINDOW if slides else np.inf)
            w, divisors = layer_of(weights, f"blk.{layer}."), 1 if slides else weights["rope_freqs"]
            x = _gemma_block(x, w, [position], divisors, _reading(caches[slides], visible))
        x = norm(x[0], weights["output_norm"])
        state = weights["nextn.post_projection"] @ x
    return weights["token_embd"] @ x


def eagle(head, model, states, text, draft, divisors=1.0):
    """In the checkpoint's own layout. Row p joins the state at p to the token at p + 1."""
    weights, w, flags = head.weights, layer_of(head.weights, "L."), head.flags
    taps = states[: len(text) - 1]
    if flags.get("norm_before_fc"):
        taps = norm(taps, weights["input_norm"])
    if flags.get("fc_norm"):
        parts = enumerate(np.split(taps, 3, axis=1))
        taps = np.hstack([norm(part, weights[f"fc_norm.{tap}"]) for tap, part in parts])
    g, embeddings = taps @ weights["fc"].T, weights.get("embed_tokens", model.weights["token_embd"])
    mlp = {f"ffn_{part}": w[f"mlp.{part}_proj"] for part in ("gate", "up", "down")}
    for depth in range(len(draft) + 1):
        e = norm(embeddings[[*text[1:], *draft[:depth]]], w["input_layernorm"])
        n, positions = norm(g, w["hidden_norm"]), np.arange(len(g))
        q, k, v = (heads(np.hstack([e, n]) @ w[f"self_attn.{p}_proj"].T, 32) for p in "qkv")
        q, k = (rope(each, positions, 500.0, divisors) for each in (q, k))
        x = attend(q, k, v, causal(len(g))) @ w["self_attn.o_proj"].T
        x += n if flags.get("norm_before_residual") else g
        h = (x + feed_forward(norm(x, w["post_attention_layernorm"]), mlp))[-1]
        g = np.vstack([g, norm(h, weights["norm"]) if flags.get("norm_output") else h])
    logits = np.full(VOCABULARY, -np.inf)
    logits[head.ids] = weights.get("lm_head", model.weights["output"]) @ norm(h, weights["norm"])
    return logits


def _convolutions(x, w, part):
    """DFlash2 mixes each row with the one before it, by weights that depend on the row."""
    if f"{part}_conv_proj" not in w:
        return x, lambda y: y
    dynamic = (x @ w[f"{part}_conv_proj"].T).reshape(len(x), 2, 2, -1).repeat(16, axis=-1)
    taps = dynamic + w[f"{part}_conv_base"]  # [row, before or after, tap, channel]

    def convolve(y, side):
        return taps[:, side, 0] * y + taps[:, side, 1] * np.vstack([0 * y[0], y[:-1]])

    return convolve(x, 0), lambda y: convolve(y, 1)


def _markov_chain(weights, rows, previous):
    """DSpark biases each row by the likeliest token of the row before. Near a tie, all is open."""
    for row in rows[:-1]:
        logits = row + weights["markov_w2"] @ weights["markov_w1"][previous]
        previous, (second, first) = logits.argmax(), np.sort(logits)[-2:]
        if first - second < 0.02:
            return np.full(len(row), np.nan)
    return rows[-1] + weights["markov_w2"] @ weights["markov_w1"][previous]


def dflash(head, model, states, text, draft):
    weights, anchor = head.weights, len(text) - 1
    context = norm(states[:anchor] @ weights["fc"].T, weights["enc.output_norm"])
    x = model.weights["token_embd"][[text[-1], *[MASK] * (BLOCK - 1)]].astype(np.float64)
    positions = np.arange(anchor + BLOCK)
    for layer, slides in enumerate(head.keys.get("attention.sliding_window_pattern", [0, 0])):
        w = layer_of(weights, f"blk.{layer}.")
        h, after = _convolutions(norm(x, w["attn_norm"]), w, "attn")
        k, v = (heads(np.vstack([context, h]) @ w[f"attn_{part}"].T, 32) for part in "kv")
        q = rope(norm(heads(h @ w["attn_q"].T, 32), w["attn_q_norm"]), positions[anchor:])
        visible = positions[anchor:, None] - positions < (WINDOW if slides else np.inf)
        attended = attend(q, rope(norm(k, w["attn_k_norm"]), positions), v, visible)
        x = x + after(attended @ w["attn_output"].T)
        h, after = _convolutions(norm(x, w["ffn_norm"]), w, "ffn")
        x = x + after(feed_forward(h, w))
    if "markov_w1" in weights:
        rows = x[int(not head.keys.get("sample_from_anchor", True)) :][: len(draft) + 1]
        return _markov_chain(
            weights, norm(rows, weights["output_norm"]) @ model.weights["output"].T, text[-1]
        )
    hidden = norm(x[len(draft) + 1], weights["output_norm"])
    logits = model.weights["output"] @ hidden
    if "selector_hidden" not in weights:
        return logits
    before = weights["selector_predecessor"][[*text, *draft][-1]]
    scores = logits + weights["selector_successor"] @ (
        before * (weights["selector_hidden"] @ hidden)
    )
    last_in, first_out = np.sort(logits)[::-1][CANDIDATES - 1 : CANDIDATES + 1]
    scores[logits < last_in] = -np.inf
    # Rounding may swap two tokens at the edge of the candidates. NaN leaves both open.
    scores[(logits > last_in - 0.02) & (logits < first_out + 0.02)] = np.nan
    return scores
