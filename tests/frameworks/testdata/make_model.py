"""Writes a llama of 16 layers and 1.5Gi to the file given. Its weights are zeros, and a hole.

With a second argument it is of 100Mi, and its weights are seeded noise.
"""

import math
import random
import struct
import sys

NOISY = len(sys.argv) > 2
LAYERS, WIDTH, HIDDEN = (16, 512, 1408) if NOISY else (16, 2048, 5632)
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
TOKEN_TYPES = [2, 3, 3] + [6] * 256
UINT32, INT32, FLOAT32, STRING, ARRAY = 4, 5, 6, 8, 9
ALIGNMENT = 32


def encode(kind: int, value: object) -> bytes:
    if isinstance(value, str):
        return struct.pack("<Q", len(value)) + value.encode()
    if isinstance(value, list):
        return struct.pack("<IQ", kind, len(value)) + b"".join(encode(kind, v) for v in value)
    return struct.pack({UINT32: "<I", INT32: "<i", FLOAT32: "<f"}[kind], value)


settings = {
    "general.architecture": (STRING, "llama"),
    "llama.context_length": (UINT32, 512),
    "llama.block_count": (UINT32, LAYERS),
    "llama.embedding_length": (UINT32, WIDTH),
    "llama.feed_forward_length": (UINT32, HIDDEN),
    "llama.attention.head_count": (UINT32, WIDTH // 128),
    "llama.attention.layer_norm_rms_epsilon": (FLOAT32, 1e-5),
    "tokenizer.ggml.model": (STRING, "llama"),
    "tokenizer.ggml.tokens": (STRING, TOKENS),
    "tokenizer.ggml.token_type": (INT32, TOKEN_TYPES),
}
shapes = {"token_embd": [WIDTH, len(TOKENS)], "output_norm": [WIDTH]}
for layer in range(LAYERS):
    shapes |= {f"blk.{layer}.{part}_norm": [WIDTH] for part in ("attn", "ffn")}
    shapes |= {f"blk.{layer}.attn_{part}": [WIDTH, WIDTH] for part in ("q", "k", "v", "output")}
    shapes |= {f"blk.{layer}.ffn_{part}": [WIDTH, HIDDEN] for part in ("gate", "up")}
    shapes[f"blk.{layer}.ffn_down"] = [HIDDEN, WIDTH]

head = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(settings))
for key, (kind, value) in settings.items():
    head += encode(STRING, key) + encode(UINT32, ARRAY if isinstance(value, list) else kind)
    head += encode(kind, value)
offset = 0
for name, shape in shapes.items():
    is_half = len(shape) == 2
    head += encode(STRING, f"{name}.weight")
    head += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, is_half, offset)
    offset += math.prod(shape) * (2 if is_half else 4)
with open(sys.argv[1], "wb") as file:
    file.write(head + bytes(-len(head) % ALIGNMENT))
    file.truncate(file.tell() + offset)
    if NOISY:
        random.seed(1)
        most = WIDTH * HIDDEN
        noise = struct.pack(f"<{2 * most}e", *(random.gauss(0, 0.05) for _ in range(2 * most)))
        for shape in shapes.values():
            start, count = 2 * random.randrange(most), math.prod(shape)
            ones = struct.pack("<f", 1) * WIDTH
            file.write(noise[start : start + 2 * count] if len(shape) == 2 else ones)
