"""Each rule gives the plain result and the plain gradients, whatever the padding holds."""

import pytest
import torch

import tdgraph
from tdgraph.static.errors import CannotReplay
from tdgraph.static.graph import as_list
from tdgraph.static.padder import RULES
from tests.replays import Calling, assert_same, poisoned_padding, replays
from tests.static import samples, search_samples
from tests.static.samples import ELSEWHERE, REFUSED, inputs

SAMPLES = samples.SAMPLES + search_samples.SAMPLES
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def outcome(model, sizes, seed):
    """The results, and the gradients of the inputs for random ones of the results; or the kind of error."""
    t = inputs(*sizes, seed)
    try:
        results = model(t)
    except (IndexError, ValueError, ZeroDivisionError, RuntimeError) as error:
        if isinstance(error, CannotReplay):
            raise
        return type(error)
    generator, tracked = torch.Generator().manual_seed(seed), [part for part in results if part.requires_grad]
    torch.autograd.backward(tracked, [torch.randn(part.shape, generator=generator).to(part) for part in tracked])
    return results, [field.grad for field in vars(t).values()]


def check(function):
    plain = Calling(lambda _, t: [result.clone() for result in as_list(function(t))])  # a view would need no rule
    mine = tdgraph.capture(Calling(plain.function), "padded")
    with poisoned_padding() as applied:
        for seed, sizes in enumerate([(7, 11), (9, 14), (8, 13), (5, 10), (11, 15)]):
            expected = outcome(plain, sizes, seed)
            assert isinstance(expected, tuple), expected
            assert_same(outcome(mine, sizes, seed), expected)
        assert replays(mine) == 3, mine.forward.explain()
        with pytest.MonkeyPatch.context() as patch:  # these may be plain, but a new recording would only cost time
            patch.setattr(mine.forward.replayer, "_record", lambda entry, given, cause: plain(*given.arguments[0]))
            for sizes in [(2, 3), (1, 1), (3, 0), (0, 0)]:
                found, expected = outcome(mine, sizes, 0), outcome(plain, sizes, 0)
                if isinstance(found, type) or isinstance(expected, type):
                    assert found == expected or not sizes[0], sizes  # torch refuses to guess a -1 among no entries
                else:
                    assert_same(found, expected)
    return applied


@pytest.mark.parametrize(
    ("names", "function"), SAMPLES, ids=[f"{at}-{row[0].split()[0]}" for at, row in enumerate(SAMPLES)]
)
def test_rule(names, function):
    assert set(names.split()) <= check(function) | {"add"}  # which stands for all that torch tags as pointwise


def test_every_rule_has_a_sample():
    assert set(RULES) == {name for names, _ in SAMPLES for name in names.split()} | set(ELSEWHERE)


@pytest.mark.parametrize(("text", "function"), REFUSED, ids=[row[0] for row in REFUSED])
def test_a_call_without_a_rule_is_refused(text, function):
    model = tdgraph.capture(Calling(lambda _, t: function(t)), "padded")
    with pytest.raises(CannotReplay, match=rf"{text}.*no padding rule \(.*samples.py:\d+"):
        for sizes in [(7, 11), (9, 14), (8, 13)]:
            model(inputs(*sizes, 0))
