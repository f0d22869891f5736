# Overlay: turns off the shortcuts that change what is computed.
data: {clip_windows: 1}
model:
  network:
    read_text_padding: true
    head: {init_args: {draws: 1}}
