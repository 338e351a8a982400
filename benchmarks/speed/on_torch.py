"""The contenders that run on PyTorch, in the form that on_jax.py describes."""

import itertools
from functools import partial

import torch
import torchattacks
import workloads as w
from torch_nets import autoattack_survivors, to_tensors, to_torch

LAYOUTS = {"channels last": torch.channels_last, "channels first": torch.contiguous_format}


def torchattacks_pgd(module, shape, batch, step_size, steps):
    return torchattacks.PGD(module, w.EPS, step_size, steps)


def foolbox_pgd(module, shape, batch, step_size, steps):
    import foolbox

    model = foolbox.PyTorchModel(module.eval(), (0, 1))
    attack = foolbox.attacks.LinfPGD(abs_stepsize=step_size, steps=steps)
    return lambda x, y: attack.run(model, x, y, epsilon=w.EPS)


def art_pgd(module, shape, batch, step_size, steps):
    from art.attacks.evasion import ProjectedGradientDescentPyTorch
    from art.estimators.classification import PyTorchClassifier

    model = PyTorchClassifier(module, torch.nn.CrossEntropyLoss(), shape, 10, clip_values=(0, 1))
    attack = ProjectedGradientDescentPyTorch(
        model,
        eps=w.EPS,
        eps_step=step_size,
        max_iter=steps,
        num_random_init=1,
        batch_size=batch,
        verbose=False,
    )
    return lambda x, y: torch.tensor(
        attack.generate(x.cpu().numpy(), y.cpu().numpy()), device=x.device
    )


def settings(make_attack, folder, task, network):
    weights, test = w.weights(folder, network), w.data(folder, network, "test", w.images(network))
    layouts = ["channels first"] if network == "fc" else LAYOUTS
    if task == "train":
        examples = w.data(folder, network, "train", w.training_images(network))
        return {
            name: _training(make_attack, weights, examples, test, LAYOUTS[name]) for name in layouts
        }
    return {
        f"{name}, batch {batch}": _attacking(make_attack, weights, test, LAYOUTS[name], batch)
        for name, batch in itertools.product(layouts, w.batch_sizes(network))
    }


def _attacking(make_attack, weights, test, layout, batch):
    module, (images, labels) = to_torch(weights, layout), to_tensors(*test, layout)
    attack = make_attack(module, images.shape[1:], batch, w.STEP_SIZE, w.STEPS)
    return (
        lambda: torch.cat(list(map(attack, images.split(batch), labels.split(batch)))),
        lambda attacked: _accuracy(module, attacked, labels),
    )


def _training(make_attack, weights, examples, test, layout):
    images, labels = to_tensors(*examples, layout)

    def train():
        module = to_torch(weights, layout)
        attack = make_attack(
            module, images.shape[1:], w.TRAIN_BATCH, w.TRAIN_STEP_SIZE, w.TRAIN_STEPS
        )
        optimizer = torch.optim.Adam(module.parameters(), w.LEARNING_RATE, fused=True)
        for x, y in zip(images.split(w.TRAIN_BATCH), labels.split(w.TRAIN_BATCH), strict=True):
            # Frozen weights spare the attack their gradients.
            module.requires_grad_(False)
            attacked = attack(x, y)
            module.requires_grad_(True).zero_grad()
            torch.nn.functional.cross_entropy(module(attacked), y).backward()
            optimizer.step()
        return module

    def survivors(module):
        x, y = to_tensors(*test, layout)
        return _accuracy(module, torchattacks.PGD(module, w.EPS, w.STEP_SIZE, w.STEPS)(x, y), y)

    return train, survivors


def _accuracy(module, images, labels):
    return (module(images).argmax(1) == labels).float().mean().item()


def pyautoattack(folder, task, network):
    x, y = w.data(folder, network, "test", w.images(network))
    run = partial(autoattack_survivors, to_torch(w.weights(folder, network)), x, y, "Linf", w.EPS)
    return {"channels last": (run, lambda count: count / len(x))}


CONTENDERS = {
    "torchattacks": partial(settings, torchattacks_pgd),
    "foolbox-torch": partial(settings, foolbox_pgd),
    "art": partial(settings, art_pgd),
    "pyautoattack": pyautoattack,
}
