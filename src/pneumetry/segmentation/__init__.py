"""Segmentation of lungs, lobes and lesions, with the models and the runtime that it requires.

`prepared_scan` runs first. The subpackages `lungs`, `lobes` and `lesions` each implement the
`PipelineStep` protocol of `steps`.
"""
