"""Published models that the compiler was not tuned on, with random weights. Each public function makes one `Job`."""

import paddle
from job import Job
from packages import load
from vision import _CLAS, _images, _job


def inception_v3() -> Job:
    return _job(paddle.vision.models.inception_v3, _images((299, 299)))


def shufflenet_v2() -> Job:
    return _job(paddle.vision.models.shufflenet_v2_x1_0, _images((224, 224)))


def pp_hgnet_tiny() -> Job:
    return _job(load(f"{_CLAS}.legendary_models.pp_hgnet:PPHGNet_tiny"), _images((224, 224)))


def convnext_tiny() -> Job:
    return _job(load(f"{_CLAS}.model_zoo.convnext:ConvNeXt_tiny"), _images((224, 224)))


def bisenet_v2() -> Job:
    return _job(lambda: load("paddleseg.models.bisenet:BiSeNetV2")(19), _images((512, 1024)))
