from tfrio.transforms.stages import steps_of

__all__ = ["steps_of"]
