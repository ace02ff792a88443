from neuronx_distributed_inference.application import CausalLM


class NeuronMistralForCausalLM(CausalLM):
    model_type = "mistral"
