// The amqplib side of the interoperability test. It exits with 0 if all that it
// reads is what it expects.
'use strict';
const assert = require('node:assert/strict');
const amqplib = require('amqplib');

const [command, uri, ...args] = process.argv.slice(2);
const typed = (type, value) => ({ '!': type, value });
const body = Buffer.from([0, 255, 128, 10, 13]);

// No id, timestamp or delivery mode, and every header type that amqplib writes.
const properties = {
  contentType: 'application/octet-stream',
  priority: 3,
  headers: {
    text: 'héllo', yes: true, nothing: null, byte: -5, short: 300, int: 70000, long: 2 ** 40, double: 1.5,
    float: typed('float', 0.25), time: typed('timestamp', 1700000000), decimal: typed('decimal', { places: 2, digits: 1999 }),
    bytes: Buffer.from([1, 2]), list: [1, 'two', { three: [3] }], table: { inner: { deep: false } },
  },
};

async function take(channel, queue) {
  const message = await new Promise((resolve, reject) => channel.consume(queue, resolve, { noAck: true }).catch(reject));
  await channel.cancel(message.fields.consumerTag);
  return message;
}

const commands = {
  async publish(channel, exchange, key) {
    channel.publish(exchange, key, body, properties);
    await channel.waitForConfirms();
  },

  // A dead letter must read like a copy that never met the library.
  async compare(channel, untouchedQueue, deadQueue) {
    const untouched = await take(channel, untouchedQueue);
    const dead = await take(channel, deadQueue);
    const headers = dead.properties.headers;
    assert.equal(headers['x-pubsub-dead-cause'], 'given up');
    assert.equal(headers['x-pubsub-dead-attempts'], 2);
    assert.equal(headers['x-pubsub-dead-routing-key'], untouched.fields.routingKey);
    for (const name of Object.keys(headers).filter((name) => /^x-(pubsub-dead-|delivery-count)/.test(name))) {
      delete headers[name];
    }
    assert.deepEqual(dead.content, body);
    assert.deepEqual(dead.properties, untouched.properties);
  },

  async read(channel, queue) {
    const { content, properties } = await take(channel, queue);
    assert.deepEqual(JSON.parse(content), { ID: 7 });
    assert.equal(properties.contentType, 'application/json');
    assert.equal(properties.deliveryMode, 2);
    assert.match(properties.messageId, /^[\w-]{22}$/);
    assert.ok(Math.abs(properties.timestamp - Date.now() / 1000) < 600);
    const { big, list, map } = properties.headers;
    assert.deepEqual({ big, list, map }, { big: 2 ** 40, list: ['a', 'b'], map: { n: 1 } });
  },
};

async function main() {
  const connection = await amqplib.connect(uri);
  await commands[command](await connection.createConfirmChannel(), ...args);
  await connection.close();
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
