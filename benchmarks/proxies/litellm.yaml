# All other settings are LiteLLM's defaults.
model_list:
  - model_name: llama-4
    litellm_params:
      model: openai/llama-4
      api_base: os.environ/BENCHMARK_UPSTREAM
      api_key: unused
      # Arbitrary prices: LiteLLM prices every request, and has no entry for this model.
      input_cost_per_token: 0.0000005
      output_cost_per_token: 0.0000015

general_settings:
  master_key: os.environ/BENCHMARK_MASTER_KEY
  custom_auth: litellm_keys.authenticate_key
