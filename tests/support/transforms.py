class Halves:
    def __call__(self, batch):
        return batch | {"image": batch["image"] / 2}
