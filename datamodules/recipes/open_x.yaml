# The paper's 15 datasets, the older Bridge copy and LIBERO. docs/recipes.md explains the keys.
# Field keys are paths under steps/, except in `drop`, where they start at the episode.

bridge_orig:
  aliases: [bridge_dataset]
  url: https://rail.eecs.berkeley.edu/datasets/bridge_release/data/tfds/bridge_dataset/1.0.0
  robot: WidowX
  control_hz: 5
  signature: {action: 7, observation/state: 7}
  cameras:
    primary: {observation/image_0: 1, observation/image_1: 1, observation/image_2: 1, observation/image_3: 1}
  frame_size: [256, 256]
  resize: stretch # Published stretched from 480 x 640.
  instruction: language_instruction
  first_step: 1 # Step 0's action is zero.
  action: # The motion that was reached, not the one commanded.
    - &reached_translation {key: observation/state, columns: [0, 1, 2], apply: difference, ahead: 1}
    - &reached_rotation {key: observation/state, columns: [3, 4, 5], apply: [difference, wrap], ahead: 1}
    - {key: action, columns: [6], apply: binarise}
  state: [{key: observation/state}]

bridge_oxe:
  aliases: [bridge]
  url: https://storage.googleapis.com/gresearch/robotics/bridge/0.1.0
  robot: WidowX
  control_hz: 5
  signature: {action/world_vector: 3, action/rotation_delta: 3, observation/state: 7}
  common_schema: true
  cameras: {primary: observation/image}
  frame_size: [480, 640]
  instruction: observation/natural_language_instruction
  first_step: 1
  action: [*reached_translation, *reached_rotation, {key: action/open_gripper}]
  state: [{key: observation/state}]

kuka:
  url: https://storage.googleapis.com/gresearch/robotics/kuka/0.1.0
  robot: Kuka iiwa
  control_hz: 10
  cameras: {primary: observation/image}
  frame_size: [512, 640]
  instruction: observation/natural_language_instruction
  action:
    - &commanded_motion {key: [action/world_vector, action/rotation_delta]}
    - &latched_gripper {key: action/gripper_closedness_action, apply: latch}
  state: [{key: [observation/clip_function_input/base_pose_tool_reached, observation/gripper_closed]}]
  drop: [{reason: failed, key: success, equals: false}]

fractal20220817_data:
  aliases: [fractal]
  url: https://storage.googleapis.com/gresearch/robotics/fractal20220817_data/0.1.0
  robot: Google robot
  control_hz: 3
  cameras: {primary: observation/image}
  frame_size: [256, 320]
  instruction: observation/natural_language_instruction
  action: [*commanded_motion, *latched_gripper]
  state: [{key: [observation/base_pose_tool_reached, observation/gripper_closed]}]

droid:
  aliases: [droid_100]
  url: https://storage.googleapis.com/gresearch/robotics/droid/1.0.1
  robot: Franka
  control_hz: 15
  cameras:
    primary: {observation/exterior_image_1_left: 1, observation/exterior_image_2_left: 1}
    wrist: observation/wrist_image_left
  frame_size: [180, 320]
  instruction: language_instruction
  action:
    - {key: action_dict/cartesian_position, apply: pose_change, ahead: 3}
    - {key: action_dict/gripper_position, apply: invert, ahead: 3}
  action_space: {units: "metres and radians over three steps, so neighbouring actions overlap"}
  state: [{key: [observation/cartesian_position, observation/gripper_position]}]
  drop: [{reason: failed, key: episode_metadata/file_path, contains: /failure/}]

furniture_bench_dataset_converted_externally_to_rlds:
  aliases: [furniture_bench]
  url: https://storage.googleapis.com/gresearch/robotics/furniture_bench_dataset_converted_externally_to_rlds/0.1.0
  robot: Franka
  control_hz: 10
  signature: {action: 8, observation/state: 35}
  cameras: {primary: observation/image, wrist: observation/wrist_image}
  frame_size: [224, 224]
  instruction: language_instruction
  action:
    - {key: action, columns: [0, 1, 2]}
    - {key: action, columns: [3, 4, 5, 6], apply: quaternion_to_euler}
    - {key: action, columns: [7], apply: [clip, invert]}
  state: [{key: observation/state, columns: [0, 1, 2, 3, 4, 5, 6, 34]}]

stanford_hydra_dataset_converted_externally_to_rlds:
  aliases: [stanford_hydra]
  url: https://storage.googleapis.com/gresearch/robotics/stanford_hydra_dataset_converted_externally_to_rlds/0.1.0
  robot: Franka
  control_hz: 10
  signature: {action: 7, observation/state: 27}
  cameras: {primary: observation/image, wrist: observation/wrist_image}
  frame_size: [240, 320]
  colour_order: bgr
  instruction: language_instruction
  action:
    - &first_six {key: action, columns: [0, 1, 2, 3, 4, 5]}
    - {key: action, columns: [6], apply: invert}
  state: [{key: observation/state, columns: [0, 1, 2, 7, 8, 9, 24]}]

language_table:
  url: https://storage.googleapis.com/gresearch/robotics/language_table/0.1.0
  robot: xArm
  control_hz: 10
  signature: {action: 2}
  cameras: {primary: observation/rgb}
  frame_size: [360, 640]
  instruction: observation/instruction # UTF-8 bytes as integers, padded with zeros.
  action: [{key: action}, {constant: [0, 0, 0, 0, 1]}]
  state: [{key: observation/effector_translation}]

robo_set:
  url: https://storage.googleapis.com/gresearch/robotics/robo_set/0.0.1
  robot: Franka
  control_hz: 5
  signature: {action: 8, observation/state: 8}
  cameras:
    primary: {observation/image_left: 2, observation/image_right: 1} # The authors' draw never picks image_top.
    wrist: observation/image_wrist
  frame_size: [240, 424]
  instruction: language_instruction
  action:
    - {key: observation/state, columns: [0, 1, 2, 3, 4, 5, 6], apply: [panda_pose, pose_change], ahead: 1}
    - {key: action, columns: [7], apply: [clip, invert], ahead: 1}
  state: [{key: observation/state}]

toto:
  url: https://storage.googleapis.com/gresearch/robotics/toto/0.1.0
  robot: Franka
  control_hz: 30
  signature: {observation/state: 7}
  common_schema: true
  cameras: {primary: observation/image}
  frame_size: [480, 640]
  instruction: observation/natural_language_instruction
  action: # Despite their names, these two fields hold an absolute pose.
    - {key: [action/world_vector, action/rotation_delta], apply: pose_change, ahead: 1}
    - {key: action/open_gripper}
  state: [{key: observation/state}]

dobbe:
  url: https://storage.googleapis.com/gresearch/robotics/dobbe/0.0.1
  robot: hand-held stick
  control_hz: 3.75
  signature: {action: 7, observation/xyz: 3, observation/rot: 3, observation/quat: 4}
  cameras: {primary: observation/wrist_image}
  frame_size: [256, 256]
  instruction: language_instruction
  action: [{key: action}]
  action_space: {frame: "world for translation, tool for rotation"}
  state: [{key: observation/state}]

viola:
  url: https://storage.googleapis.com/gresearch/robotics/viola/0.1.0
  robot: Franka
  control_hz: 20
  cameras: {primary: observation/agentview_rgb, wrist: observation/eye_in_hand_rgb}
  frame_size: [224, 224]
  instruction: observation/natural_language_instruction
  action: [*commanded_motion, {key: action/gripper_closedness_action, apply: [clip, invert]}]
  action_space: {units: controller inputs from -1 to 1}
  state: [{key: [observation/joint_states, observation/gripper_states]}]

nyu_franka_play_dataset_converted_externally_to_rlds:
  aliases: [nyu_franka_play]
  url: https://storage.googleapis.com/gresearch/robotics/nyu_franka_play_dataset_converted_externally_to_rlds/0.1.0
  robot: Franka
  control_hz: 3
  signature: {action: 15, observation/state: 13}
  cameras: {primary: observation/image, secondary: observation/image_additional_view}
  frame_size: [128, 128]
  instruction: language_instruction
  action:
    - {key: action, columns: [7, 8, 9]}
    - {key: action, columns: [10, 11, 12], apply: wrap}
    - {key: action, columns: [13], apply: clip}
  state: [{key: observation/state, columns: [7, 8, 9, 10, 11, 12]}]

berkeley_fanuc_manipulation:
  aliases: [berkeley_fanuc]
  url: https://storage.googleapis.com/gresearch/robotics/berkeley_fanuc_manipulation/0.1.0
  robot: Fanuc
  control_hz: 10
  signature: {action: 6, observation/state: 13, observation/end_effector_state: 7}
  cameras: {primary: observation/image, wrist: observation/wrist_image}
  frame_size: [224, 224]
  colour_order: bgr
  instruction: language_instruction
  action: [{key: action}, {key: observation/state, columns: [6], apply: invert}] # No gripper command is stored.
  state: [{key: observation/state, columns: [0, 1, 2, 3, 4, 5, 6]}]

jaco_play:
  url: https://storage.googleapis.com/gresearch/robotics/jaco_play/0.1.0
  robot: Jaco 2
  control_hz: 10
  cameras: {primary: observation/image, wrist: observation/image_wrist}
  frame_size: [224, 224]
  instruction: observation/natural_language_instruction
  action: [{key: action/world_vector}, {constant: [0, 0, 0]}, *latched_gripper]
  action_space: {units: controller inputs from -0.2 to 0.2}
  state: [{key: observation/end_effector_cartesian_pos}]

dlr_edan_shared_control_converted_externally_to_rlds:
  aliases: [dlr_edan]
  url: https://storage.googleapis.com/gresearch/robotics/dlr_edan_shared_control_converted_externally_to_rlds/0.1.0
  robot: EDAN
  control_hz: 5
  signature: {action: 7, observation/state: 7}
  common_schema: true
  cameras: {primary: observation/image}
  frame_size: [360, 640]
  instruction: language_instruction
  action: [*first_six, {key: action, columns: [6], apply: invert}]
  action_space: {units: "metres and radians, with angles in zxy order"}
  state: [{key: observation/state}]

libero_spatial_no_noops: &libero
  url: hf://datasets/openvla/modified_libero_rlds/libero_spatial_no_noops/1.0.0
  aliases: [libero_spatial, libero, libero_no_noops]
  robot: Franka in LIBERO
  control_hz: 20
  signature: {action: 7, observation/state: 8, observation/joint_state: 7}
  common_schema: true
  cameras: {primary: observation/image, wrist: observation/wrist_image} # Turned 180 degrees from the simulator's.
  frame_size: [256, 256]
  instruction: language_instruction
  action: [*first_six, {key: action, columns: [6], apply: [clip, invert]}]
  action_space: {units: controller inputs from -1 to 1}
  state: [{key: observation/state}]

libero_object_no_noops:
  <<: *libero
  url: hf://datasets/openvla/modified_libero_rlds/libero_object_no_noops/1.0.0
  aliases: [libero_object]

libero_goal_no_noops:
  <<: *libero
  url: hf://datasets/openvla/modified_libero_rlds/libero_goal_no_noops/1.0.0
  aliases: [libero_goal]

libero_10_no_noops:
  <<: *libero
  url: hf://datasets/openvla/modified_libero_rlds/libero_10_no_noops/1.0.0
  aliases: [libero_10, liber_o10]
