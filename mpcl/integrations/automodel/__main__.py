"""Trains on a config of Automodel's bi-encoder recipe, with the arguments of its own script."""

from mpcl.integrations.automodel import TrainBiEncoderRecipe, private

if __name__ == "__main__":
    recipe = TrainBiEncoderRecipe(private.parse_args_and_load_config())
    recipe.setup()
    recipe.run_train_validation_loop()
