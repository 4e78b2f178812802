"""The process that holds Gram matrices on a GPU. Any error ends it, and its parent says why."""

from screener.measure.probe.lifeline import attach

_BAND_ROWS = 1024  # Summed in float64 on the host, because MPS has no such type.


def serve() -> None:
    connection = attach()
    import torch

    grams: dict[int, torch.Tensor] = {}
    while True:
        (key, width, device), verb, array = connection.recv()
        if key not in grams:
            grams[key] = torch.zeros(width, width, device=device)
        values = torch.tensor(array)
        if verb == "add":
            rows = values.to(device)
            grams[key].addmm_(rows.T, rows)
            connection.send(None)
        else:
            bands = (band.cpu().double() for band in grams[key].split(_BAND_ROWS))
            parts = [(float(band.square().sum()), band @ values) for band in bands]
            product = torch.cat([part for _, part in parts])
            connection.send((sum(squares for squares, _ in parts), product.numpy()))


if __name__ == "__main__":
    serve()
