"""Reduces a JSON Schema to the few constructs that a grammar can enforce.

The result never allows a value that the schema forbids. It may allow less, where the schema leaves
a choice: `oneOf` keeps the parts of each option that no other option matches.
"""

from tgi_trtllm._schema.graph import Graph, reduce_schema
from tgi_trtllm._schema.limits import SchemaError
from tgi_trtllm._schema.plain import is_misread, plain_schema

__all__ = ["Graph", "SchemaError", "is_misread", "plain_schema", "reduce_schema"]
