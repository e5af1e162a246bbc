// Preloaded into Node, this keeps a program's test servers off the network.
const { Server } = require("node:net");
Server.prototype.listen = function (port, ...rest) {
  const ready = rest.find((each) => typeof each === "function");
  // With a host, `listen` binds only later, and callers read `address()` straight after the call.
  this._listen2("127.0.0.1", port, 4, 511);
  return ready ? this.once("listening", ready) : this;
};
