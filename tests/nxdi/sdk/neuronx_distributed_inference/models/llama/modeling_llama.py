from neuronx_distributed_inference.application import CausalLM


class NeuronLlamaForCausalLM(CausalLM):
    model_type = "llama"
