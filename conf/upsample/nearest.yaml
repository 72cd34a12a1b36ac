# Each cell is repeated, as in FPN (Lin et al., 2017).
_target_: skyablate.nn.upsampling.Nearest
_partial_: true
