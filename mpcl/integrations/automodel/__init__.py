"""mpcl under NeMo Automodel. Read `recipe.py` first."""

from importlib.util import find_spec

if find_spec("nemo_automodel") is None:
    raise ModuleNotFoundError(
        "this part of mpcl needs NeMo Automodel. Run: pip install nemo-automodel==0.7.0",
        name="nemo_automodel",
    )

from mpcl.integrations.automodel.recipe import TrainBiEncoderRecipe

__all__ = ["TrainBiEncoderRecipe"]
