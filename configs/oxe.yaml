# The paper's pretraining. The network, the optimiser and the augmentation are the defaults.
trainer: {max_steps: 100000}
data:
  batch_size: 8192 # 32 GPUs x 256. Fewer GPUs accumulate gradients to reach it.
  clip_windows: 4
  mixture: # Percent of the windows, from Table 1 of "Diffusion Transformer Policy" (arXiv 2410.15959).
    bridge_orig: 21.86
    kuka: 17.47
    fractal20220817_data: 16.15
    droid: 13.69
    furniture_bench_dataset_converted_externally_to_rlds: 6.73
    stanford_hydra_dataset_converted_externally_to_rlds: 6.11
    language_table: 6.01
    robo_set: 2.99
    toto: 2.78
    dobbe: 1.94
    viola: 1.30
    nyu_franka_play_dataset_converted_externally_to_rlds: 1.14
    berkeley_fanuc_manipulation: 1.07
    jaco_play: 0.67
    dlr_edan_shared_control_converted_externally_to_rlds: 0.08
