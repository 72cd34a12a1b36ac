# VisDrone2019-DET in its official layout.
_target_: skyablate.data.readers.visdrone.read
_partial_: true
root: datasets/visdrone  # holds VisDrone2019-DET-train and -val; `skyablate data download visdrone` puts them here
