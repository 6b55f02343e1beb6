"""The detector: preprocessing, gallery classification and postprocessing."""
