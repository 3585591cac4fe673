import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main():
    features, labels = torch.randn(600, 8), torch.arange(600) % 3 + 1
    model = nn.Linear(8, 3).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in DataLoader(TensorDataset(features, labels), batch_size=32):
        loss = nn.functional.cross_entropy(model(x.cuda()), y.cuda())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
