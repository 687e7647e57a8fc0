package pubsubtest

// Trigger names the frame at which Proxy.CutOn cuts a connection.
type Trigger struct {
	// Method is the AMQP method to wait for. It is required.
	Method Method
	// Direction is the way that it must travel. Default BothWays.
	Direction Direction
	// After forwards the method frame and then cuts, before any content that follows it and before any answer.
	// Default false: the frame never arrives.
	After bool
	// Skip lets this many matching frames pass first. Default 0.
	Skip int
}

type armedTrigger struct {
	Trigger
	fired chan struct{}
}

// Method identifies an AMQP 0-9-1 method.
type Method uint32

// MethodID returns the Method with the given class and method ids.
func MethodID(class, method uint16) Method { return Method(class)<<16 | Method(method) }

// The methods that clients commonly use.
const (
	ConnectionStart     Method = 10<<16 | 10
	ConnectionStartOk   Method = 10<<16 | 11
	ConnectionTune      Method = 10<<16 | 30
	ConnectionTuneOk    Method = 10<<16 | 31
	ConnectionOpen      Method = 10<<16 | 40
	ConnectionOpenOk    Method = 10<<16 | 41
	ConnectionClose     Method = 10<<16 | 50
	ConnectionCloseOk   Method = 10<<16 | 51
	ConnectionBlocked   Method = 10<<16 | 60
	ConnectionUnblocked Method = 10<<16 | 61

	ChannelOpen    Method = 20<<16 | 10
	ChannelOpenOk  Method = 20<<16 | 11
	ChannelClose   Method = 20<<16 | 40
	ChannelCloseOk Method = 20<<16 | 41

	ExchangeDeclare   Method = 40<<16 | 10
	ExchangeDeclareOk Method = 40<<16 | 11
	ExchangeBind      Method = 40<<16 | 30
	ExchangeBindOk    Method = 40<<16 | 31
	ExchangeUnbind    Method = 40<<16 | 40
	ExchangeUnbindOk  Method = 40<<16 | 51

	QueueDeclare   Method = 50<<16 | 10
	QueueDeclareOk Method = 50<<16 | 11
	QueueBind      Method = 50<<16 | 20
	QueueBindOk    Method = 50<<16 | 21
	QueueUnbind    Method = 50<<16 | 50
	QueueUnbindOk  Method = 50<<16 | 51

	BasicQos       Method = 60<<16 | 10
	BasicQosOk     Method = 60<<16 | 11
	BasicConsume   Method = 60<<16 | 20
	BasicConsumeOk Method = 60<<16 | 21
	BasicCancel    Method = 60<<16 | 30
	BasicCancelOk  Method = 60<<16 | 31
	BasicPublish   Method = 60<<16 | 40
	BasicReturn    Method = 60<<16 | 50
	BasicDeliver   Method = 60<<16 | 60
	BasicGet       Method = 60<<16 | 70
	BasicGetOk     Method = 60<<16 | 71
	BasicAck       Method = 60<<16 | 80
	BasicReject    Method = 60<<16 | 90
	BasicNack      Method = 60<<16 | 120

	ConfirmSelect   Method = 85<<16 | 10
	ConfirmSelectOk Method = 85<<16 | 11

	TxSelect     Method = 90<<16 | 10
	TxSelectOk   Method = 90<<16 | 11
	TxCommit     Method = 90<<16 | 20
	TxCommitOk   Method = 90<<16 | 21
	TxRollback   Method = 90<<16 | 30
	TxRollbackOk Method = 90<<16 | 31
)
