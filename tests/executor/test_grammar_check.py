"""What may reach xgrammar 0.1.32, judged against that release itself."""

import re

import numpy as np
import psutil
import pytest

from tests.executor.stand_in import ROOT
from tests.support.models import model_folder
from tgi_trtllm._backends.grammar import XGrammarCheck, xgrammar
from tgi_trtllm._backends.grammar import check as check_module
from tgi_trtllm._backends.grammar.helper import prepare
from tgi_trtllm._contract import Grammar

pytestmark = pytest.mark.skipif(bool(xgrammar.unavailable()), reason="needs xgrammar 0.1.32")


def fault(regex):
    return prepare(xgrammar.Compiler(), "regex", regex)


@pytest.mark.parametrize("regex", [r"\p{L}", "(?i)a", "a(?=b)", "("])
def test_what_would_throw_in_the_forward_pass_is_refused(regex):
    assert fault(regex).startswith("xgrammar cannot compile it: ")


@pytest.mark.parametrize(
    ("pattern", "wrong"), [(r"\Aa", "Aa"), ("[^é]", "é"), (r"[^\u00e9]", "é"), ("[a&&b]", "&")]
)
def test_a_regex_that_xgrammar_misreads_is_refused(pattern, wrong):
    assert xgrammar.matches(xgrammar.Compiler().compile("regex", pattern), wrong)
    assert "xgrammar" in fault(pattern)


def test_a_sound_regex_passes_as_it_is():
    regex = r"(yes|no), \d+\.\d{2} [^,\n]*\-é"
    assert fault(regex) == ("regex", regex)


def test_a_schema_reaches_xgrammar_as_ebnf_which_keeps_its_range():
    compiler, schema = xgrammar.Compiler(), '{"type": "number", "minimum": 0, "maximum": 1}'
    assert xgrammar.matches(compiler.compile("json_schema", schema), "1.5")
    grammar = compiler.compile(*prepare(compiler, "json_schema", schema))
    assert xgrammar.matches(grammar, "0.5") and not xgrammar.matches(grammar, "1.5")


@pytest.fixture(scope="module")
def tokenizer_json():
    return (model_folder() / "tokenizer.json").read_text()


def test_a_special_token_cannot_stand_for_its_text(tokenizer_json):
    tokenizer = xgrammar.describe_tokenizer(tokenizer_json, [2], 49152 + 32)
    grammar = xgrammar.Compiler(tokenizer).compile("regex", "[^a]*")
    mask = np.empty(49152 // 32 + 1, np.int32)
    xgrammar.matcher(grammar).fill_next_token_bitmask(mask, 0, False)
    allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
    # <|endoftext|>, the EOS token, "!", and padding beyond the tokenizer.
    assert allowed[[0, 2, 17, 49152]].tolist() == [0, 1, 1, 0]


def test_the_check_outlives_a_slow_grammar_and_a_dead_helper(tokenizer_json, monkeypatch):
    before = set(psutil.Process().children())
    with XGrammarCheck(tokenizer_json, [2], 49152) as check:
        assert check(Grammar("regex", "a+")) == Grammar("regex", "a+")
        [helper] = set(psutil.Process().children()) - before
        helper.suspend()
        with monkeypatch.context() as patch:
            patch.setattr(check_module, "COMPILE_SECONDS", 0.1)
            assert "more than 0.1 s" in check(Grammar("regex", "b+"))
        assert check(Grammar("regex", "b+")) == Grammar("regex", "b+")
        [helper] = set(psutil.Process().children()) - before
        helper.kill()
        assert check(Grammar("regex", "a+")) == Grammar("regex", "a+")
        check(Grammar("regex", "c+"))  # It may find the helper dead, or dying.
        assert "Unicode" in check(Grammar("regex", r"\p{L}"))
    assert set(psutil.Process().children()) == before


def test_the_tests_install_the_release_that_is_pinned():
    project = (ROOT / "pyproject.toml").read_text()
    assert re.findall(r"xgrammar==([\d.]+)", project) == [xgrammar.XGRAMMAR_VERSION]
