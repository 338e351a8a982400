"""Named sets of options for `jaxrobust train`. This module must not import JAX."""

_MNIST = "--data mnist --validation 1000 --net certifiable"
_CIFAR = "--data cifar10 --validation 1000 --eps 8/255"
_CIFAR_SGD = f"{_CIFAR} --optimizer sgd --weight-decay 2.5e-4 --ramp-epochs 0"

RECIPES = {
    "mnist-certified-0.1": f"{_MNIST}",
    "mnist-certified-0.3": f"{_MNIST}",
    "mnist-robust-0.3": f"{_MNIST}",
    "cifar10-pgd": f"""{_CIFAR_SGD} --net preact-resnet --objective pgd --steps 10 --epochs 100
        --augment crop=4 flip --ema 0.995""",
    "cifar10-fast": f"""{_CIFAR_SGD} --net preact-resnet --objective fast --epochs 30
        --augment crop=4 flip""",
    "cifar10-trades": f"""{_CIFAR_SGD} --net wide-resnet --net-options activation=silu
        --objective trades --steps 10 --epochs 200 --augment crop=4 flip cutout=16 --ema 0.995
        --weight-perturbation 0.005""",
    "cifar10-certified": f"""{_CIFAR} --net certifiable
        --net-options channels=64,64,128,128,128 strides=1,1,2,1,1 hidden=512 --objective mixed
        --epochs 240 --ramp-epochs 80 --learning-rate 5e-4 --clip-norm 10 --augment crop=2 flip""",
}
