"""Gives a synthetic Qwen3.8-Flash-Next the routing and the draft acceptance of a trained one.

Everything follows from the weights, so any engine sees the same. They divide the residual stream:

| part | written by | read by |
|---|---|---|
| `CONSTANT` | the embedding, alike for all tokens | the first layer, in place of biases |
| `TOPIC` | the first layer: an average of recent tokens | the routers, and the output a little |
| `DRIFT` | each shared expert, in a few elements of its own | the routers of the next few layers |
| `TOKEN` | the embedding | the output, and the routers a little |

The topic changes slowly whatever the tokens are, so random and generated tokens route alike. The
MTP head passes its token and the topic on to the output. It lacks the small amounts that the
model's other weights add, and those make it wrong about one time in four.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

# The parts begin and end at the edges of quantized blocks, whose scales can then mask them.
CONSTANT, TOPIC, DRIFT, TOKEN = slice(0, 256), slice(256, 512), slice(512, 1024), slice(1024, None)
# The size of the embedding's elements. Random layers add about 0.6, so a larger size makes the MTP
# head right more often.
EMBEDDING_SIZE = 8.5
# The size of the elements of the topic and the drift, relative to that.
WRITTEN_SIZE = 0.5
# The number of tokens over which the topic is averaged.
TOPIC_TOKENS = 64
# The parts of the variance of a router's scores. The constant gives the fixed skew.
CONSTANT_SHARE, TOPIC_SHARE, DRIFT_SHARE, TOKEN_SHARE = 0.03, 0.59, 0.16, 0.22
# The elements of the drift that one layer writes, and what is left of their share a layer later.
DRIFT_ELEMENTS, DRIFT_DECAY = 10, 0.5
# The standard deviation of the logits, at which a few tokens hold most of the probability.
LOGIT_SIZE = 8.0
# A hyper-connection's gates are all near this, so a layer reads the normed stream times it.
GATE = 0.5
# The size of what a random shared expert of gain 1 writes, given inputs of size `GATE`.
SHARED_EXPERT_SIZE = 0.069
# A block of each type of embedding, without its scale, whose weights all equal that scale.
EVEN_BLOCKS = {"IQ3_S": bytes(110), "Q2_K": b"\x01" * 16 + b"\x55" * 64 + bytes(4)}


@dataclass(frozen=True)
class Stored:
    """A tensor in the file, which is changed in place."""

    kind: str
    shape: tuple[int, int]  # rows, columns
    std: float
    blocks: np.ndarray  # bytes, as rows, blocks of a row, bytes of a block
    scale_bytes: slice  # where a block has its f16 scales

    @property
    def scales(self) -> np.ndarray:
        return self.blocks[:, :, self.scale_bytes].view(np.float16)

    def scale_columns(self, gains: np.ndarray) -> None:
        self.scales[:] *= gains[:: self.shape[1] // self.blocks.shape[1], None]

    def assign(self, values: np.ndarray) -> None:
        """Replaces the values of an F32 or Q8_0 tensor."""
        if self.kind == "F32":
            self.blocks.view(np.float32).reshape(self.shape)[:] = values
            return
        groups = values.reshape(self.shape[0], -1, 32)
        scales = np.abs(groups).max(axis=2, keepdims=True) / 127
        self.scales[:] = scales
        self.blocks[:, :, 2:] = np.rint(groups / np.maximum(scales, 1e-30)).astype(np.int8)


def kinds(layers: int) -> dict[str, str]:
    """The tensors that are written value by value, and so need a simple type."""
    names = ["0.attn_qkv_gate", "0.ssm_beta_alpha", "0.ssm_out", f"{layers}.nextn.eh_proj"]
    return {f"blk.{name}.weight": "Q8_0" for name in names}


class Rewriter:
    """Rewrites the random weights of a model with `layers` layers and an MTP head."""

    def __init__(self, tensors: Mapping[str, Stored], layers: int, seed: int) -> None:
        self.tensors, self.layers = tensors, layers
        self.rng = np.random.default_rng([seed, len(tensors)])
        self.width = self.weight("token_embd").shape[1]
        self.embedding_rms = rms(self.by_part(1, 0, 0, 1)) * EMBEDDING_SIZE
        self.stream_rms = rms(self.by_part(1, WRITTEN_SIZE, 0, 1)) * EMBEDDING_SIZE
        # The size of the constant's and the token's elements, as a layer reads them.
        self.read_size = GATE * EMBEDDING_SIZE / self.stream_rms

    def rewrite(self) -> None:
        self.embedding()
        self.topic()
        for layer in range(self.layers):
            self.drift(layer)
        for layer in range(self.layers + 1):
            self.router(layer)
        self.output()
        self.draft_head()

    def weight(self, name: str) -> Stored:
        return self.tensors[name + ".weight"]

    def by_part(self, constant: float, topic: float, drift: float, token: float) -> np.ndarray:
        values = np.empty(self.width, dtype=np.float32)
        values[CONSTANT], values[TOPIC] = constant, topic
        values[DRIFT], values[TOKEN] = drift, token
        return values

    def random(self, rows: int, columns: int) -> np.ndarray:
        return self.rng.standard_normal((rows, columns), dtype=np.float32)

    def reading(self, part: slice, rows: int, size: float) -> np.ndarray:
        """Random rows that read one part, and give results of that size from inputs of size 1."""
        values = np.zeros((rows, self.width), dtype=np.float32)
        count = values[:, part].shape[1]
        values[:, part] = self.random(rows, count) * (size / count**0.5)
        return values

    def embedding(self) -> None:
        table = self.weight("token_embd")
        table.scale_columns(self.by_part(0, 0, 0, EMBEDDING_SIZE / table.std))
        table.blocks[:, 0] = np.frombuffer(EVEN_BLOCKS[table.kind], dtype=np.uint8)
        table.scales[:, 0, 0] = EMBEDDING_SIZE

    def topic(self) -> None:
        """Makes the first DeltaNet a moving average, by giving all tokens one key and query."""
        projection, out = self.weight("blk.0.attn_qkv_gate"), self.weight("blk.0.ssm_out")
        values = out.shape[1]
        keys = self.reading(CONSTANT, projection.shape[0] // 2 - values, 2 / self.read_size)
        # SiLU gives the values a mean. Opposite pairs cancel it: silu(x) - silu(-x) = x.
        pairs = self.reading(TOKEN, values // 2, 8 / self.read_size).repeat(2, axis=0)
        pairs[1::2] *= -1
        gates = self.reading(TOKEN, values, 0.1)
        projection.assign(np.concatenate([keys, keys, pairs, gates]))
        convolution = self.weight("blk.0.ssm_conv1d")
        convolution.assign(np.eye(convolution.shape[1])[-1])

        # The update strength is the average's rate, and the state does not decay otherwise.
        strengths = self.weight("blk.0.ssm_beta_alpha")
        logit = self.by_part(-np.log(TOPIC_TOKENS - 1) / self.read_size, 0, 0, 0)
        strengths.assign(np.tile(logit / logit[CONSTANT].size, (strengths.shape[0], 1)))
        self.tensors["blk.0.ssm_a"].assign(np.array(-1e-4))

        # A head's norm divides by about the mean of its values, which is 0.4 of their spread.
        self.weight("blk.0.ssm_norm").assign(np.array(1.0))
        difference = GATE * (2 * TOPIC_TOKENS) ** -0.5 / 0.4
        gain = WRITTEN_SIZE * EMBEDDING_SIZE / difference / (values // 2) ** 0.5
        rows = np.zeros(out.shape, dtype=np.float32)
        rows[TOPIC] = self.random(len(rows[TOPIC]), values // 2).repeat(2, axis=1) * gain
        rows[:, 1::2] *= -1
        out.assign(rows)

    def drift_of(self, layer: int) -> slice:
        first = (
            DRIFT.start + layer % ((DRIFT.stop - DRIFT.start) // DRIFT_ELEMENTS) * DRIFT_ELEMENTS
        )
        return slice(first, first + DRIFT_ELEMENTS)

    def drift(self, layer: int) -> None:
        down = self.weight(f"blk.{layer}.ffn_down_shexp")
        size = SHARED_EXPERT_SIZE * down.std * down.shape[1] ** 0.5
        down.scales[self.drift_of(layer)] *= WRITTEN_SIZE * EMBEDDING_SIZE / size

    def router(self, layer: int) -> None:
        router = self.weight(f"blk.{layer}.ffn_gate_inp")
        # The first layer and the head see no drift, so the token takes its share.
        earlier = range(layer if layer < self.layers else 0)
        shares = [DRIFT_SHARE * (1 - DRIFT_DECAY) * DRIFT_DECAY ** (layer - 1 - x) for x in earlier]
        parts = [(self.drift_of(x), shares[x], WRITTEN_SIZE) for x in earlier[-8:]]
        parts += [(CONSTANT, CONSTANT_SHARE, 1), (TOPIC, TOPIC_SHARE, WRITTEN_SIZE)]
        parts += [(TOKEN, TOKEN_SHARE + DRIFT_SHARE - sum(shares), 1)]
        each = [self.reading(x, router.shape[0], share**0.5 / size) for x, share, size in parts]
        router.assign(np.sum(each, axis=0) / self.read_size)

    def output(self) -> None:
        output = self.weight("output")
        gains = self.by_part(0, 1, 0, 1)
        inputs = self.by_part(0, WRITTEN_SIZE, 0, 1) * self.read_size
        output.scale_columns(gains * (LOGIT_SIZE / output.std / np.linalg.norm(inputs)))
        self.make_neutral("output_hc")

    def draft_head(self) -> None:
        head = f"blk.{self.layers}.nextn."
        of_token = np.diag(self.by_part(1, 0, 0, 1) * self.embedding_rms)
        of_hidden = np.diag(self.by_part(0, 1, 0, 0) * self.stream_rms)
        self.weight(head + "eh_proj").assign(np.concatenate([of_token, of_hidden], axis=1))
        for name in ("enorm", "hnorm"):
            self.weight(head + name).assign(np.array(1.0))
        self.make_neutral(head + "hc_head")

    def make_neutral(self, connection: str) -> None:
        """Makes a last hyper-connection a plain mean, so that the model's and the head's agree."""
        self.weight(connection + "_norm").assign(np.array(1.0))
        self.weight(connection + "_up").scales[:] *= 0.1


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
