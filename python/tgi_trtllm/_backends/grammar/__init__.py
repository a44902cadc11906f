"""Decides which grammars TensorRT-LLM may see, and writes JSON Schemas as EBNF for it.

It compiles them with xgrammar inside the forward pass, where one exception fails every running
request and a slow compilation stalls them all. And xgrammar accepts much that it does not enforce.
"""

from tgi_trtllm._backends.grammar.check import XGrammarCheck

__all__ = ["XGrammarCheck"]
