apiVersion: v2
name: kvferry
description: An LLM server that runs prefill and decode on separate workers
type: application
version: 0.1.0
appVersion: 0.1.0
# For the sleep action of preStop. Claims for Neuron devices need 1.34.
kubeVersion: ">=1.30.0-0"
