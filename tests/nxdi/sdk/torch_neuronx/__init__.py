"""The one call of torch-neuronx that goes with the stand-in for NxDI."""
