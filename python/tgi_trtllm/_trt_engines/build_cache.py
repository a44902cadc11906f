"""`serve --backend executor` on a checkpoint: builds its engine once, and finds it again."""

import logging
import re
from dataclasses import replace

from tgi_trtllm._model.files import read_json
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions, ModelOptions
from tgi_trtllm._scratch import cache_folder
from tgi_trtllm._trt_engines.build import build, is_built, manifest_for, record_windows
from tgi_trtllm._trt_engines.checkpoint import default_length
from tgi_trtllm._trt_engines.plan import make_plan
from tgi_trtllm._trt_engines.recipe import DEFAULT_TOTAL_TOKENS, Recipe
from tgi_trtllm._trt_engines.release import require_pinned_release

logger = logging.getLogger(__name__)


def cached_engine(model: Model, options: BackendOptions) -> Model:
    if model.kind == "engine":
        return model
    require_pinned_release()
    plan = make_plan(model, _recipe(model, options))
    manifest = manifest_for(plan)
    label = re.sub(r"[^\w.-]", "", plan.recipe.model_id.rpartition("/")[2])
    folder = cache_folder("engines") / f"{label}-{manifest.identity[:16]}"
    if is_built(manifest, folder):
        record_windows(manifest, folder)
    else:
        for note in plan.notes:
            logger.info(note)
        build(plan, manifest, folder)
    logger.info("Serving the engine in %s", folder)
    return replace(model, kind="engine", folder=folder, config=read_json(folder / "config.json"))


def _recipe(model: Model, options: BackendOptions) -> Recipe:
    recipe = Recipe.of(ModelOptions(model.id), options)
    if recipe.max_total_tokens is None and (options.max_input_tokens or 0) >= DEFAULT_TOTAL_TOKENS:
        return replace(recipe, max_total_tokens=default_length(model))
    return recipe
