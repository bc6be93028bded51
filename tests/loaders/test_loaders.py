"""Real loaders, with no glue. `make loaders` installs them and runs this."""

import pathlib

import datasets
import equinox as eqx
import grain
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from torchdata.stateful_dataloader import StatefulDataLoader

import funcnets as fn

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore:::grain", "ignore:::datasets")

N, SIZE = 22, 4  # so the last batch is short
X = np.random.default_rng(0).standard_normal((N, 3), np.float32)
Y = X @ np.float32([1, -2, 3])
ROWS = [{"x": X[i], "y": Y[i], "file": f"{i}.wav", "head": "ab"[i % 2]} for i in range(N)]


def table():
    return datasets.Dataset.from_list(ROWS)


LOADERS = {
    "PyTorch": lambda: torch.utils.data.DataLoader(ROWS, SIZE),
    "PyTorch, with a worker": lambda: torch.utils.data.DataLoader(
        ROWS, SIZE, num_workers=1, multiprocessing_context="spawn"
    ),
    "Grain": lambda: grain.MapDataset.source(ROWS).batch(SIZE),
    "Grain, iterated": lambda: grain.MapDataset.source(ROWS).batch(SIZE).to_iter_dataset(),
    "datasets": lambda: table().iter(SIZE),
    "datasets, batched": lambda: table().batch(SIZE),
    "datasets, streamed": lambda: table().to_iterable_dataset().iter(SIZE),
    **{
        f"datasets, as {form}": lambda form=form: table().with_format(form).iter(SIZE)
        for form in ("numpy", "torch", "jax", "pandas", "arrow")
    },
    "datasets in PyTorch": lambda: torch.utils.data.DataLoader(table().with_format("torch"), SIZE),
}


def by_hand():
    """SGD on a weight vector, with a bias for each head, and the final loss on all rows."""
    w, biases, heads = np.zeros(3), np.zeros(2), np.arange(N) % 2
    for rows in np.array_split(np.arange(N), range(SIZE, N, SIZE)):
        error = X[rows] @ w + biases[heads[rows]] - Y[rows]
        w -= 0.2 * error @ X[rows] / len(rows)
        np.subtract.at(biases, heads[rows], 0.2 * error / len(rows))
    return w, ((X @ w + biases[heads] - Y) ** 2).mean()


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_of_dicts(name):
    def loss(model, batch):
        traces.append(1)
        y = model["heads"](batch["head"], batch["x"] @ model["w"])
        return ((y - batch["y"]) ** 2).mean()

    heads = fn.Bank.of(dict.fromkeys("ab", eqx.Partial(jnp.add, jnp.zeros(()))))
    start = stepped = fn.Trainer({"w": jnp.zeros(3), "heads": heads}, optax.sgd(0.1), loss)
    traces, (w, error) = [], by_hand()
    for batch in LOADERS[name]():
        stepped, _ = stepped.step(batch)
    for end in stepped, start.fit(LOADERS[name](), progress=False):
        np.testing.assert_allclose(end.model["w"], w, 1e-5)
    assert end.evaluate(LOADERS[name]())["loss"] == pytest.approx(error, 1e-5)
    assert len(traces) == 6  # each interface, for two sizes


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.bool])
def test_a_loader_of_tuples(dtype):
    rows = [(torch.full((2,), i % 2).to(dtype), i, f"{i}.png") for i in range(N)]
    loader = torch.utils.data.DataLoader(rows, SIZE)
    loss = lambda w, x, label, _: w * (x.sum() + label.sum())
    end = fn.Trainer(jnp.zeros(()), optax.sgd(1.0), loss).fit(loader, progress=False)
    assert end.model == -(N + sum(range(N)))


def test_tensors_that_are_views_or_need_gradients():
    start = fn.Trainer(jnp.ones(()), optax.sgd(1.0), lambda w, x: w * x[0, 1])
    x = torch.arange(6.0).reshape(2, 3)
    views = [x.T, x.T.bfloat16(), x.T.clone().requires_grad_()]
    assert [start.step(view)[1]["loss"] for view in views] == [3] * 3


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"-": 0, "a": 1, "b": 2}, "-"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="-")


@pytest.mark.parametrize("form", [None, "np", "pt"])
def test_a_tokenizers_output(form):
    def loss(w, batch):
        traces.append(1)
        mask = batch.attention_mask
        return fn.Loss((w[batch["input_ids"]] * mask).sum() / mask.sum(), weight=mask.sum())

    texts, encode = [["a", "a a b"], ["b b b", "b"], ["a b a", "b b a"]], tokenizer()
    traces, batches = [], [encode(x, padding=True, return_tensors=form) for x in texts]
    start = fn.Trainer(jnp.float32([0, 0, 1]), optax.sgd(1.0), loss)
    assert start.evaluate(batches)["loss"] == pytest.approx(8 / 14)
    assert start.fit(batches, progress=False).model.tolist() == pytest.approx([0, -1.25, -0.75])
    assert len(traces) == 2


def test_a_sharded_model_that_transformers_saved(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size=1000)
    state = model.state_dict()
    like = {name: jnp.zeros(x.shape, jnp.bfloat16) for name, x in state.items()}
    assert len([*tmp_path.glob("*.safetensors")]) > 1
    expected = {name: x.tolist() for name, x in state.items()}
    assert {name: x.tolist() for name, x in fn.load(tmp_path, like).items()} == expected
    head = fn.flax.port({"lm_head": {"weight": like["lm_head.weight"]}}, state, ignore="model")
    assert head["lm_head"]["weight"].tolist() == expected["lm_head.weight"]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_narrow_floats_that_pytorch_saved(dtype, tmp_path):
    x = torch.tensor([[0.25, 1.0, 8.0]]).to(getattr(torch, dtype))
    safetensors.torch.save_file({"w": x}, tmp_path / "file")
    assert fn.load(tmp_path / "file", {"w": jnp.ones((1, 3), dtype)})["w"].tolist() == [
        [0.25, 1, 8]
    ]


def test_tied_weights_stay_tied_on_the_way_back():
    def tied():
        model = torch.nn.ModuleDict(
            {"emb": torch.nn.Embedding(3, 2), "head": torch.nn.Linear(2, 3, False)}
        )
        model["head"].weight = model["emb"].weight
        return model

    source, rules = tied().state_dict(), {"embedding": "weight"}
    ours = fn.port({"emb": fn.nn.Embed(3, 2, key=jax.random.key(0))}, source, rules)
    tensors = fn.export(jax.tree.map(jnp.negative, ours), source, rules)
    (other := tied()).load_state_dict({name: torch.tensor(x) for name, x in tensors.items()})
    assert (other["emb"].weight == -source["emb.weight"]).all()


def test_the_manuals_rules_for_pytorchs_layers():
    page = (pathlib.Path(__file__).parents[2] / "docs/porting.md").read_text()
    exec(
        page.partition("## PyTorch's layers")[2].split("```")[1].removeprefix("python"),
        own := {"np": np},
    )
    x, key = torch.randn(5, 4), jax.random.key(0)
    for theirs, like, rules in (
        (
            torch.nn.MultiheadAttention(4, 2),
            fn.nn.MultiHeadAttention(2, 4, key=key),
            own["attention"],
        ),
        (torch.nn.LSTM(4, 3), fn.nn.RNN(fn.nn.LSTMCell(4, 3, key=key)), own["lstm"]),
        (
            torch.nn.GRU(4, 3),
            fn.nn.RNN(fn.nn.GRUCell(4, 3, use_candidate_bias=True, key=key)),
            own["gru"],
        ),
    ):
        expected = theirs(*[x] * (3 if rules is own["attention"] else 1))[0].detach()
        np.testing.assert_allclose(
            fn.port(like, theirs.state_dict(), rules)(x.numpy()), expected, atol=1e-5
        )


class Numbers:
    """A data set that notes what is read."""

    def __init__(self):
        self.read = []

    def __len__(self):
        return 60

    def __getitem__(self, i):
        self.read.append(i)
        return np.float32(i)


def from_grain(source):
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return grain.MapDataset.source(source).shuffle(seed=1).to_iter_dataset(options).batch(2)


def from_torchdata(source):
    return StatefulDataLoader(source, 2, shuffle=True, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("loader", [from_grain, from_torchdata])
@hypothesis.settings(max_examples=4)
@hypothesis.given(stop=hypothesis.strategies.integers(1, 28))
def test_a_stateful_loader_resumes_to_the_bit_with_no_replay(loader, stop, tmp_path_factory):
    start = fn.Trainer(jnp.zeros(()), optax.adam(0.1), lambda w, x: ((w - x) ** 2).mean())
    options = {"checkpoint": tmp_path_factory.mktemp("run") / "run", "progress": False}
    expected = start.fit(loader(whole := Numbers()), progress=False)
    # A step that fails leaves batches that were read ahead.
    poison = np.float32(whole.read[2 * stop])
    failing = lambda w, x: ((w - x) ** 2).mean() / (x[0] != poison)
    with pytest.raises(FloatingPointError):
        fn.Trainer(jnp.zeros(()), optax.adam(0.1), failing).fit(loader(Numbers()), **options)
    end = start.fit(loader(rest := Numbers()), **options)
    assert end.model == expected.model and rest.read == whole.read[2 * stop :]
    assert end.history["loss"].tolist() == expected.history["loss"].tolist()


def test_a_shuffled_stream_resumes_with_every_example(tmp_path):
    stream = datasets.Dataset.from_dict({"x": np.arange(80.0)}).to_iterable_dataset(4)
    batches = lambda: stream.shuffle(seed=0, buffer_size=20).batch(4)
    start = fn.Trainer(jnp.zeros(()), optax.sgd(0.1), lambda w, b: ((w - b["x"]) ** 2).mean())
    options = {"checkpoint": tmp_path / "run", "progress": False}
    start.fit(batches(), 10, **options)
    assert start.fit(batches(), **options).model == start.fit(batches(), progress=False).model
