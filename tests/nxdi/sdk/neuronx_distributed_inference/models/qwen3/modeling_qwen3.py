from neuronx_distributed_inference.application import CausalLM


class NeuronQwen3ForCausalLM(CausalLM):
    model_type = "qwen3"
