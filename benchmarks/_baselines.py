"""The usual ways to look inside a model, applied to the tensors that layerscope records."""

from functools import partial

from torch import Tensor, no_grad


class Baseline:
    """Hands each weight, buffer, gradient, update, activation and input to ``observe``."""

    def __init__(self, model, optimizer):
        self.model, self.step = model, 0
        model.register_forward_pre_hook(lambda _, inputs: self.observe("input", inputs[0]))
        for name, module in model.named_modules():
            module.register_forward_hook(partial(self.after_layer, name))
        optimizer.register_step_pre_hook(self.before_update)
        optimizer.register_step_post_hook(self.after_update)

    def after_layer(self, name, module, inputs, output):
        self.observe(f"activation/{name}", output.detach())
        output.register_hook(partial(self.observe, f"activation_grad/{name}"))

    def before_update(self, *_):
        self.before = {name: p.detach().clone() for name, p in self.model.named_parameters()}
        for name, parameter in self.model.named_parameters():
            self.observe(f"weight/{name}", parameter.detach())
            self.observe(f"grad/{name}", parameter.grad)
        for name, buffer in self.model.named_buffers():
            self.observe(f"buffer/{name}", buffer)

    def after_update(self, *_):
        for name, parameter in self.model.named_parameters():
            self.observe(f"update/{name}", parameter.detach() - self.before[name])
        self.step += 1


class TensorBoard(Baseline):
    def __init__(self, model, optimizer, path):
        from torch.utils.tensorboard import SummaryWriter

        super().__init__(model, optimizer)
        self.writer = SummaryWriter(str(path))
        self.flush, self.close = self.writer.flush, self.writer.close

    def observe(self, name, tensor):
        self.writer.add_histogram(name, tensor, self.step)

    def log(self, loss):
        self.writer.add_scalar("loss", loss, self.step)


class Reductions(Baseline):
    """One torch reduction for each statistic. It stores nothing, which flatters it."""

    def __init__(self, model, optimizer, path):
        super().__init__(model, optimizer)
        self.rows = []
        self.flush = self.close = self.rows.clear

    def observe(self, name, tensor):
        x = tensor.float()
        moments = (x.mean(), x.std(), x.min(), x.max(), x.abs().mean(), x.norm())
        counts = ((x == 0).sum(), x.isnan().sum(), x.isinf().sum())
        self.rows.append((name, [v.item() for v in moments + counts], x.histc(64).tolist()))

    def log(self, loss):
        self.rows.append(("loss", loss))


class OneRead:
    """The least that a recorder made of hooks must do: one sum over each distinct tensor.

    It measures no update, keeps no record of the loss, the data or the loop, and stores nothing.
    """

    def __init__(self, model, optimizer, path):
        self.weights, self.latest = list(model.parameters()), None
        for module in model.modules():
            module.register_forward_hook(self.after_layer)
        optimizer.register_step_pre_hook(self.before_update)
        self.flush = self.close = lambda: None

    def after_layer(self, module, inputs, output):
        if isinstance(output, Tensor) and (mark := output.grad_fn) is not self.latest:
            self.latest = mark
            output.detach().sum()
            if mark is not None:
                mark.register_prehook(self.before_node)

    def before_node(self, gradients):
        if gradients[0] is not None:
            gradients[0].sum()

    def before_update(self, *_):
        self.latest = None
        with no_grad():
            for weight in self.weights:
                weight.sum()
                weight.grad.sum()

    def log(self, loss):
        pass
