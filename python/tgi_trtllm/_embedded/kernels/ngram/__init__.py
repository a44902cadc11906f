"""N-gram drafts."""

from tgi_trtllm._embedded.kernels.dispatch import dispatch
from tgi_trtllm._embedded.kernels.ngram import reference

draft_ngrams = dispatch(reference.draft_ngrams)
