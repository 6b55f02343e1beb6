"""Writers for detections and annotated frames."""
