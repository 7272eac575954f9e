"""Accelerate's names that nbaccel lacks, and errors that say what to use in their place."""

import opcode
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

_OF_MODULES = {
    "It needs no `Accelerator`: import it from `accelerate`, which can be installed too.": """
        are_libraries_initialized calculate_maximum_sizes check_cuda_fp8_capability
        check_cuda_p2p_ib_support check_device_map check_device_same check_os_kernel
        check_tied_parameters_in_config check_tied_parameters_on_same_device clean_device_map
        compute_module_total_buffer_size convert_bytes convert_file_size_to_int
        convert_outputs_to_fp32 ConvertOutputsToFp32 CustomDtype dtype_byte_size find_device
        get_accelerator_free_memory get_current_device_type get_data_structure get_driver_version
        get_free_port get_gpu_info get_int_from_env get_max_layer_size
        get_module_children_bottom_up get_module_class_from_name get_module_leaves
        get_module_size_with_ties get_non_persistent_buffers get_pretty_name get_shape honor_type
        id_tensor_storage ignorant_find_batch_size initialize_tensors is_habana_gaudi1
        is_namedtuple is_peft_model is_port_in_use is_tensor_information is_torch_tensor
        is_torch_xpu_tensor listify load load_state_dict merge_dicts model_has_dtensor
        move_to_device named_module_tensors normalize_device override_numa_affinity
        pad_input_tensors parse_choice_from_env parse_flag_from_env recursive_getattr
        retie_parameters set_module_tensor_to_device set_numa_affinity slice_tensors str_to_bool
        TensorInformation""",
    "Use torch's `register_forward_pre_hook` and `register_forward_hook`, or `dispatch_model`, "
    "`cpu_offload` and `cpu_offload_with_hook`. A model that transformers or diffusers has placed "
    "carries Accelerate's own hooks: for those, import it from `accelerate`.": """
        add_hook_to_module align_module_device AlignDevicesHook attach_align_device_hook
        attach_align_device_hook_on_blocks attach_execution_device_hook
        attach_layerwise_casting_hooks CpuOffload has_offloaded_params LayerwiseCastingHook
        ModelHook remove_hook_from_module remove_hook_from_submodules SequentialHook
        UserCpuOffloadHook""",
    "Use `dispatch_model`, `disk_offload` or `load_checkpoint_and_dispatch`. The weights that they "
    "offload can be read like any others, as by `model.state_dict()`.": """
        extract_submodules_state_dict fallback_allocate get_state_dict_from_offload
        get_state_dict_offloaded_model load_offloaded_weight load_offloaded_weights offload_weight
        offload_state_dict OffloadedWeightsLoader PrefixedDataset save_offload_index""",
    "Use `load_checkpoint_and_dispatch(..., quantization=...)`, or transformers' "
    "`BitsAndBytesConfig`.": """
        BnbQuantizationConfig get_keys_to_not_convert get_parameter_device
        get_quantized_model_device_map has_4bit_bnb_layers is_bitsandbytes_multi_backend_available
        load_and_quantize_model quantize_and_offload_8bit replace_with_bnb_layers""",
    "Use `accelerator.prepare(loader)`, whose result is always a `DataLoaderShard`, and "
    "`DataLoaderConfiguration` to say how it is divided.": """
        BatchSamplerShard DataLoaderAdapter DataLoaderDispatcher DataLoaderStateMixin get_sampler
        IterableDatasetShard MpDeviceLoaderWrapper""",
    "Import it from `nbaccel.data_loader`. Megatron-LM's is not supported.": "prepare_data_loader",
    "Use `skip_first_batches(loader, n)`.": "SkipBatchSampler SkipDataLoader",
    "`save_state` has a format of its own, with no such file. Read a checkpoint with "
    "`accelerator.load_state`, or its weights with `merge_fsdp_weights`.": """
        FSDP_MODEL_NAME OPTIMIZER_NAME RNG_STATE_NAME SAMPLER_NAME SCALER_NAME SCHEDULER_NAME""",
    "Use `accelerator.save_state` and `load_state`, or `save_model` for weights alone. They work "
    "for sharded models too.": """
        clean_state_dict_for_safetensors load_accelerator_state load_custom_state load_fsdp_model
        load_fsdp_optimizer save_accelerator_state save_custom_state save_fsdp_model
        save_fsdp_optimizer""",
    "Pass a `FullyShardedDataParallelPlugin` to `Accelerator`, and `prepare` does the rest.": """
        disable_fsdp_ram_efficient_loading enable_fsdp_ram_efficient_loading ensure_weights_retied
        fsdp2_apply_ac fsdp2_canonicalize_names fsdp2_load_full_state_dict
        fsdp2_prepare_auto_wrap_policy fsdp2_prepare_model fsdp2_switch_optimizer_parameters
        get_fsdp2_grad_scaler get_parameters_from_modules""",
    "Pass a `DeepSpeedPlugin` to `Accelerator`, and `prepare` does the rest. The plugin in force "
    "is `accelerator.deepspeed_plugin`, and its config is `deepspeed_config`.": """
        deepspeed_required DeepSpeedEngineWrapper DeepSpeedOptimizerWrapper
        DeepSpeedSchedulerWrapper HfDeepSpeedConfig
        map_pytorch_optim_to_deepspeed""",
    "Use `deepspeed.zero.GatheredParameters`, or `accelerator.get_state_dict(model)`.": """
        GatheredParameters""",
    "Use `Accelerator(dynamo_plugin=TorchDynamoPlugin(use_regional_compilation=True, ...))`.": """
        compile_regions compile_regions_deepspeed compile_regions_fsdp2 has_compiled_regions
        has_repeated_blocks is_repeated_blocks""",
    'Use `mixed_precision="fp8"`, which always uses torchao, and `AORecipeKwargs`.': """
        apply_fp8_autowrap contextual_fp8_autocast convert_model convert_model_to_fp8_ao
        filter_first_and_last_linear_layers filter_linear_layers find_first_last_linear_layers
        FP8BackendType FP8RecipeKwargs has_ao_layers has_transformer_engine_layers
        is_transformer_engine_mxfp8_available MSAMPRecipeKwargs setup_fp8_env TERecipeKwargs
        torchao_required""",
    "Use `accelerator.autocast()` and `accelerator.scaler`.": """
        get_grad_scaler get_mixed_precision_context_manager patch_optimizer_step""",
    "Prepare the model under `ParallelismConfig(pp_size=...)`, and call it without gradients.": """
        prepare_pippy""",
    "Use the sizes of `ParallelismConfig`, which takes no handlers.": """
        DeepSpeedSequenceParallelConfig get_model_tp_size
        prepare_extend_env_parallelism_config TorchContextParallelConfig TorchTensorParallelConfig
        TorchTensorParallelPlugin""",
    "Megatron-LM itself does not run here. Use `ParallelismConfig` and `forward_backward`.": """
        AbstractTrainStep add_model_config_to_megatron_parser avg_losses_across_data_parallel_group
        BertTrainStep finish_mpu_init gather_across_data_parallel_groups GPTTrainStep initialize
        MegatronEngine MegatronLMDummyDataLoader MegatronLMDummyScheduler
        MegatronLMOptimizerWrapper MegatronLMSchedulerWrapper model_provider_func
        parse_bert_config parse_glm4_moe_config parse_gpt2_config parse_llama_config
        parse_t5_config prepare_model_optimizer_scheduler prepare_optimizer prepare_scheduler
        T5TrainStep megatron_lm_initialize megatron_lm_prepare_data_loader
        megatron_lm_prepare_model_optimizer_scheduler megatron_lm_prepare_optimizer
        megatron_lm_prepare_scheduler""",
    "Start ranks with `notebook_launcher` or `nbaccel launch`, and check a machine with "
    "`nbaccel test`.": """
        ComputeEnvironment convert_dict_to_env_variables env_var_path_add
        prepare_deepspeed_cmd_env prepare_multi_gpu_env prepare_sagemager_args_inputs
        prepare_simple_launcher_cmd_env prepare_tpu PrepareForLaunch SageMakerDistributedType
        test_launch TORCH_LAUNCH_PARAMS""",
    "Ask `PartialState()` for its `device`, `backend`, `process_index` and `num_processes`.": """
        CPUInformation get_cpu_distributed_information get_distributed_backend
        get_torch_accelerator_backend""",
    "Use `gather`, `gather_object`, `broadcast` or `broadcast_object_list`. They always check that "
    "the ranks agree, and raise an `NbaccelError` if not.": """
        CannotPadNestedTensorWarning chained_operation copy_tensor_to_devices
        DistributedOperationException gather_tensor_shape TORCH_DISTRIBUTED_OPERATION_TYPES
        verify_operation""",
    "Name trackers in `Accelerator(log_with=...)`, or pass it an instance of your own "
    "`GeneralTracker`. `accelerator.get_tracker(name)` gives one that has started.": """
        filter_trackers get_available_trackers register_tracker_class""",
    "Use `is_torch_xla_available(check_is_tpu=True)`.": "is_tpu_available",
    'Run `pip install "nbaccel[tpu]"`.': "install_xla",
    "Use `patch_environment` or `clear_environment`.": "purge_accelerate_environment",
    "Call `rich.traceback.install()`.": "rich",
    "Derive from Python's `enum.Enum`.": "BaseEnum EnumWithContains",
    "Each `Accelerator` has its own state, and nothing is shared.": """
        do_nothing ThreadLocalSharedDict""",
}

_OF_OBJECTS = {
    "Use the accelerator's `parallelism_config` and `maybe_context_parallel`.": """
        deepspeed_ulysses_dl_adapter is_composable_parallelism_enabled megatron_lm_plugin
        torch_tp_plugin""",
    "Keep the handlers that you pass as `kwargs_handlers`.": """
        ao_recipe_handler autocast_handler ddp_handler fp8_recipe_handler init_handler
        msamp_recipe_handler profile_handler scaler_handler te_recipe_handler""",
    'Ask whether `mixed_precision == "fp8"`, which always uses torchao.': """
        delayed_fp8_autocast fp8_backend fp8_enabled has_fp8_handler""",
    "Use `accelerator.deepspeed_plugin`, whose config is `deepspeed_config`.": """
        deepspeed_config deepspeed_engine_wrapped""",
    "LOMO is not supported. Use `backward` with another optimizer, and FSDP or DeepSpeed to save "
    "memory.": "has_lomo_optimizer lomo_backward",
    "Make the last forward and backward pass outside `no_sync`, or use `accumulate`.": """
        trigger_sync_in_backward""",
    "Use `set_trigger` and `check_trigger`.": "flag_tensor",
    "Use `gather_for_metrics`, which drops the padding of a last batch.": "remainder",
    "Use `in_dataloader` and `end_of_dataloader`.": "active_dataloader dataloader_references",
    "Use `num_steps`, `sync_with_dataloader` and `sync_gradients`.": """
        adjust_scheduler initialized is_xla_gradients_synced plugin_kwargs""",
    "Use `device`, which this rank has already been set to.": "set_device",
    "Use `use_distributed`. Ranks are never forked from the kernel.": "fork_launched",
    "Use `mixed_precision`.": "downcast_bfloat",
}


def _advice(owner: str, name: str, table: dict[str, str]) -> str | None:
    """`None` for a name that is not Accelerate's."""
    if not name.startswith("_"):
        for advice, names in table.items():
            if name in names.split():
                return f"{owner} has no {name!r}, which is Accelerate's. {advice}"
    return None


def missing(module: str, name: str, caller: FrameType) -> Exception:
    """What the `__getattr__` of `module` raises when the code in `caller` asks for `name`."""
    if (text := _advice(module, name, _OF_MODULES)) is None:
        return AttributeError(f"module {module!r} has no attribute {name!r}")
    # `from module import name` drops an AttributeError's text, and `hasattr` needs that class.
    ahead = (opcode.opname[each] for each in caller.f_code.co_code[caller.f_lasti :: 2])
    if next(each for each in ahead if each != "EXTENDED_ARG") == "IMPORT_FROM":
        return ImportError(text, name=module)
    return AttributeError(text)


def explain(namespace: dict[str, Any]) -> None:
    """Have a module say what to use in place of the names that it lacks."""

    def refuse(name: str) -> NoReturn:
        raise missing(namespace["__name__"], name, sys._getframe(1))

    namespace["__getattr__"] = refuse


class Explained:
    """Says what to use in place of an attribute that only Accelerate's class has."""

    if not TYPE_CHECKING:  # A type checker would take every attribute to exist.

        def __getattr__(self, name: str) -> Any:
            if text := _advice(f"nbaccel's {type(self).__name__}", name, _OF_OBJECTS):
                raise AttributeError(text)
            return object.__getattribute__(self, name)  # For Python's error, or a property's own.
