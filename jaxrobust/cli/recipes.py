"""Named sets of options for `jaxrobust train`. This module must not import JAX."""

_MNIST = """--data mnist --validation 2000 --net certifiable --learning-rate 4e-3
    --net-options strides=3,2 hidden=512 sharpness=30 --clip-norm 10 --ema 0.995"""
_CIFAR = "--data cifar10 --validation 1000 --eps 8/255"
_CIFAR_SGD = f"{_CIFAR} --optimizer sgd --weight-decay 2.5e-4 --ramp-epochs 0"

RECIPES = {
    "mnist-certified-0.1": f"""{_MNIST} --objective mixed --eps 0.15 --validation-eps 0.1
        --epochs 25 --ramp-epochs 2 --augment crop=1""",
    "mnist-certified-0.3": f"""{_MNIST} --objective mixed --eps 0.3 --interval-weight 0.8
        --epochs 45 --ramp-epochs 3""",
    "mnist-robust-0.3": f"""{_MNIST} --objective pgd --eps 0.3 --steps 6 --epochs 30
        --augment crop=1""",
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
